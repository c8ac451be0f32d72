"""Small compile results made by hand, with sizes that are easy to count."""

from workbench.core.formats import parse_format, plain_format
from workbench.core.layout import Layout, WeightForm, extent
from workbench.core.program import Access, Buffer, Kernel, Phase
from workbench.core.result import CompileResult, Region, Settings, Source
from workbench.core.targets import load_target, with_field
from workbench.core.units import round_up

ARENA = "arena.scratch"
BYTES = WeightForm(plain_format("uint8"))


def placed(rows, alignment=256):
    """Regions from (name, kind, shape, form), end to end."""
    regions, end = [], 0
    for name, kind, shape, form in rows:
        stored, elements = extent(shape, form), 1
        for size in shape:
            elements *= size
        region = Region(
            name=name, device=0, kind=kind, offset=round_up(end, alignment), size=stored.size,
            format=form.format.name, shape=shape, elements=elements,
            padding_bytes=stored.padding_bytes, form=form,
        )  # fmt: skip
        regions.append(region)
        end = region.end
    return tuple(regions)


def _kernel(target, phase, name, flops, source):
    is_weight = source.kind == "weight"
    seconds, bound = target.roofline(flops, source.size + 512, "bfloat16")
    return Kernel(
        name=name, device=0, op="gemm" if is_weight else "attention", phase=phase, flops=flops,
        hardware_flops=flops, in_const_bytes=source.size * is_weight,
        in_bytes=source.size * (not is_weight), out_bytes=512,
        intensity=flops / (source.size + 512), seconds=seconds, bound=bound, dtype="bfloat16",
        accesses=(Access(source.name, source.name, source.size, 0), Access(name, ARENA, 0, 512)),
    )  # fmt: skip


def toy_build(
    layers=3, context=64, weights="bf16", tile=(1, 1), capacity=None, name="toy", extra=()
):
    """Each layer has a 96×128 `mlp` weight and a cache of 32 bf16 values a token."""
    target = load_target("h200")
    target = with_field(target, "memory.capacity", capacity) if capacity else target
    form, bf16 = (
        WeightForm(parse_format(weights), Layout(tile=tile)),
        WeightForm(parse_format("bf16")),
    )
    regions = placed(
        [(f"layers.{n}.mlp.weight", "weight", (96, 128), form) for n in range(layers)]
        + [(each, "weight", (32, 32), bf16) for each in extra]
        + [(f"layers.{n}.attn.cache", "kv", (context, 32), bf16) for n in range(layers)]
        + [(ARENA, "activation", (2048,), BYTES)]
    )
    by_name, phases = {region.name: region for region in regions}, {"prefill": 8, "decode": 1}
    kernels = [
        _kernel(target, phase, f"layers.{n}.{module}", 2 * tokens * source.elements, source)
        for phase, tokens in phases.items()
        for n in range(layers)
        for module, part in (("attn", "cache"), ("mlp", "weight"))
        for source in [by_name[f"layers.{n}.{module}.{part}"]]
    ]
    lives = (("early", 0, 512, 0, 1), ("wide", 512, 1536, 1, 1))
    buffers = [
        Buffer(name=each, phase=phase, arena=ARENA, offset=offset, size=size, dtype="uint8",
               format="uint8", first=first, last=last, shape=(size,), form=BYTES)
        for phase in phases
        for each, offset, size, first, last in lives
    ]  # fmt: skip
    settings = Settings(context=context, prefill=8, layers=layers, weight_format=weights)
    return CompileResult(
        model=name, source=Source("preset", "{}"), target=target, settings=settings,
        requested=Settings(context=context), params=layers * 96 * 128,
        active_params=layers * 96 * 128, regions=regions, kernels=tuple(kernels),
        phases=tuple(Phase(phase, tokens, (), (), 2048, 2048) for phase, tokens in phases.items()),
        buffers=tuple(buffers),
    )  # fmt: skip
