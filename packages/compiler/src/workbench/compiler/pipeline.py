"""The compiler, stage by stage: source, capture, passes, plan, count, verify."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from os import PathLike
from typing import Any

from msgspec.structs import asdict, replace

from workbench.compiler.assemble import assemble
from workbench.compiler.capture.graphs import Graphs
from workbench.compiler.graph import LENGTH, POSITION, Captured, ModelFacts, Sizes, Trace
from workbench.compiler.passes.caches import size_caches
from workbench.compiler.passes.copies import drop_copies
from workbench.compiler.passes.forms import FormatChoice, tensor_forms, weight_forms
from workbench.compiler.passes.fuse import fuse
from workbench.compiler.plan import Schedule, Stored
from workbench.compiler.progress import Progress, silent
from workbench.compiler.remarks import active_params, notes, warnings
from workbench.compiler.settings import check_positions, choose_formats, choose_sizes, requested
from workbench.compiler.source import Model, resolve
from workbench.core.errors import WorkbenchError
from workbench.core.layout import WeightForm
from workbench.core.result import CompileResult, Settings
from workbench.core.target import Target
from workbench.core.targets import load_target


def compile_model(
    model: str | PathLike[str] | CompileResult | Sequence[Mapping[str, Any]] | Mapping[str, Any],
    target: str | PathLike[str] | Target = "h200",
    *,
    batch: int = 1,
    context: int | None = None,
    prefill: int | None = None,
    layers: int | None = None,
    part: str = "all",
    images: int | None = None,
    image_size: int | None = None,
    page_size: int | None = None,
    weight_format: str | None = None,
    kv_format: str | None = None,
    activation_format: str | None = None,
    encode: Iterable[str] | Mapping[str, str] = (),
    fuse: bool = True,
    reuse: bool = True,
    with_weights: bool = False,
    progress: Progress = silent,
) -> CompileResult:
    """Compile a model for a target. The keywords mirror the flags of `workbench compile`.

    `model` is a preset, a hub id, a folder, a `config.json`, a hand-written sequence as a file or
    a list, or an earlier result, whose model is compiled again. `with_weights` checks the
    checkpoint now, and has `save` write the image.
    """
    settings = requested(
        batch=batch,
        context=context,
        prefill=prefill,
        layers=layers,
        part=part,
        images=images,
        image_size=image_size,
        page_size=page_size,
        weight_format=weight_format,
        kv_format=kv_format,
        activation_format=activation_format,
        encode=encode,
        fuse=fuse,
        reuse=reuse,
    )
    device = load_target(target)
    source = resolve(model, with_weights, progress)
    if source.source.kind == "sequence":
        from workbench.compiler.sequence import compile_sequence

        return compile_sequence(source, device, settings)
    result = _compile(source, device, settings, progress)
    if with_weights:
        from workbench.compiler.image import attach_image

        attach_image(result, source, progress)
    return result


def recompile(result: CompileResult, **changes: Any) -> CompileResult:
    """Compile a result's model again, as it was asked for but for `changes` to the keywords."""
    keywords: dict[str, Any] = {"target": result.target, **asdict(result.requested), **changes}
    return compile_model(result, **keywords)


def recompile_phase(
    result: CompileResult, target: Target, phase: str, **changes: Any
) -> CompileResult:
    """As `recompile`, but sooner: the whole map, with the buffers and kernels of one phase."""
    if result.source.kind == "sequence":
        return recompile(result, target=target, **changes)
    asked = requested(**asdict(result.requested) | changes)
    return _compile(resolve(result, False, silent), target, asked, silent, phase)


def _compile(
    model: Model, target: Target, asked: Settings, progress: Progress, only: str | None = None
) -> CompileResult:
    formats = choose_formats(asked, model.scheme, target)
    graphs = Graphs(model.name, model.source.config, asked, progress)
    facts = graphs.facts
    settings = choose_sizes(asked, facts, formats)
    phases, skipped = _capture(graphs, facts, asked, settings)

    progress("Planning memory and counting kernels", None)
    traces = {
        name: size_caches(drop_copies(captured.trace), sizes, settings.page_size)
        for name, (sizes, captured) in phases.items()
    }
    forms = weight_forms(facts.weights, traces.values(), formats, target)
    schedules = [
        _schedule(name, sizes, traces[name], forms, formats, target, settings.fuse)
        for name, (sizes, _) in phases.items()
    ]
    params = sum(prod(weight.shape) for weight in facts.weights.values() if weight.is_parameter)
    result = CompileResult(
        model=model.name,
        source=model.source,
        target=target,
        settings=settings,
        requested=asked,
        params=params,
        active_params=active_params(params, traces.values()),
        regions=(),
        constants={k: v for _, each in phases.values() for k, v in each.constants.items()},
        notes=notes(traces, formats),
        warnings=(*skipped, *warnings(traces, facts, settings, model.scheme)),
    )
    weights = [Stored(name, "weight", w.shape, forms[name]) for name, w in facts.weights.items()]
    return assemble(result, weights, schedules, only)


def _capture(
    graphs: Graphs, facts: ModelFacts, asked: Settings, settings: Settings
) -> tuple[dict[str, tuple[Sizes, Captured]], list[str]]:
    """The phases, and warnings. Prefill and decode are one pass, at two numbers of tokens."""
    phases, skipped = {}, list[str]()

    def add(name: str, kind: str, sizes: Sizes) -> Trace:
        captured = graphs.at(kind, sizes)
        if captured.failure:
            raise WorkbenchError(captured.failure)
        phases[name] = (sizes, captured)
        skipped.extend(filter(None, [captured.omission]))
        return captured.trace

    if settings.images:
        try:
            add("vision", "vision", Sizes(settings.batch * settings.images, 1, 1))
        except WorkbenchError as error:
            if asked.images or asked.image_size or "text" not in facts.passes:
                raise
            skipped.append(f"the vision weights are placed, but there is no vision phase: {error}")
    if settings.prefill and settings.context:
        sizes = Sizes(settings.batch, settings.prefill, settings.context)
        trace = add("prefill", "text", sizes)
        check_positions(trace, facts, settings.context)
        if trace.with_role("kv", "state"):
            add("decode", "text", replace(sizes, tokens=1))
    return phases, skipped


def _schedule(
    name: str,
    sizes: Sizes,
    trace: Trace,
    weights: dict[str, WeightForm],
    formats: FormatChoice,
    target: Target,
    fused: bool,
) -> Schedule:
    """Prefill is counted for a full first chunk, and decode for a full cache."""
    forms = tensor_forms(trace, weights, formats, target)
    position = sizes.context - 1 if name == "decode" else 0
    groups = fuse(trace) if fused else [[step] for step in trace.steps]
    values = {POSITION: position, LENGTH: sizes.tokens}
    return Schedule(name, sizes.tokens, values, trace, groups, forms, formats.activation.element)
