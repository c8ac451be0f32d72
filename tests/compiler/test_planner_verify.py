import pytest
from msgspec.structs import replace

from workbench.compiler.planner.verify import verify_result
from workbench.core import (
    Buffer,
    CompileResult,
    Kernel,
    Region,
    WeightForm,
    WorkbenchError,
    load_target,
    parse_format,
)
from workbench.core.program import COUNTERS, Access, Phase
from workbench.core.result import SCRATCH_ARENA, Settings, Source

STORED = {"format": "bf16", "shape": (128,), "form": WeightForm(parse_format("bf16"))}


def sound_result():
    def region(name, kind, offset, size):
        place = {"device": 0, "offset": offset, "size": size}
        return Region(name=name, kind=kind, elements=128, padding_bytes=0, **place, **STORED)

    def buffer(name, offset, first, last, *overwritten_by):
        place = {"arena": SCRATCH_ARENA, "offset": offset, "size": 256, "dtype": "bfloat16"}
        life = {"phase": "decode", "first": first, "last": last, "overwritten_by": overwritten_by}
        return Buffer(name=name, **place, **life, **STORED)

    def kernel(name, *tensors):
        accesses = (Access("w", "w", 256, 0), *(Access(t, SCRATCH_ARENA, 256, 0) for t in tensors))
        cost = dict.fromkeys((*COUNTERS, "intensity", "seconds"), 0) | {"bound": "memory"}
        labels = {"name": name, "op": "add", "phase": "decode", "dtype": "bfloat16"}
        return Kernel(device=0, accesses=accesses, **labels, **cost)

    return CompileResult(
        model="tiny",
        source=Source("sequence"),
        target=load_target("h200"),
        settings=Settings(),
        requested=Settings(),
        params=128,
        active_params=128,
        regions=(region("w", "weight", 0, 256), region(SCRATCH_ARENA, "activation", 256, 768)),
        phases=(Phase("decode", 1, (), (), 512, 512),),
        buffers=(buffer("a", 0, 0, 1), buffer("b", 256, 1, 2, "b2"), buffer("c", 0, 2, 2)),
        kernels=(kernel("k0", "a"), kernel("k1", "a", "b"), kernel("k2", "b", "b2", "c")),
    )


@pytest.mark.parametrize(
    ("table", "row", "change", "message"),
    [
        ("regions", 1, {"offset": 0}, "before the last one ends at 256"),
        ("regions", 1, {"offset": 300}, "not aligned"),
        ("regions", 1, {"name": "w"}, "listed twice"),
        ("regions", 0, {"size": 128}, "128 bytes, and its form takes 256"),
        ("buffers", 1, {"offset": 0}, "'a' of decode and buffer 'b' of decode"),
        ("buffers", 1, {"offset": 260}, "not aligned"),
        ("buffers", 1, {"offset": 768}, "outside arena.scratch"),
        ("buffers", 1, {"size": 128}, "128 bytes, and its form takes 256"),
        ("buffers", 1, {"last": 3}, "outside the phase"),
        ("buffers", 1, {"dtype": "int4"}, "int4 is a 4-bit type"),
        ("buffers", 1, {"overwritten_by": ()}, "'k2' of decode touches 'b2'"),
        ("buffers", 1, {"overwritten_by": ("a",)}, "two buffers"),
        ("buffers", 0, {"last": 0}, "'k1' of decode touches 'a'"),
        ("buffers", 0, {"last": 2}, "both live at step 2"),
    ],
)
def test_a_result_broken_on_purpose_is_caught(table, row, change, message):
    result = sound_result()
    verify_result(result)
    rows = list(getattr(result, table))
    rows[row] = replace(rows[row], **change)
    with pytest.raises(WorkbenchError, match=message):
        verify_result(replace(result, **{table: tuple(rows)}))
