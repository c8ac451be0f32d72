"""The memory map: buffers in arenas, and regions in device memory."""

from collections.abc import Iterable
from math import prod
from typing import Any

from msgspec import Struct

from workbench.compiler.graph import Trace
from workbench.compiler.passes.fuse import Shape, shape_of
from workbench.compiler.planner import peak_bytes, plan_arena
from workbench.core.dtypes import SUB_BYTE_DTYPES
from workbench.core.formats import plain_format
from workbench.core.layout import WeightForm, extent
from workbench.core.program import Buffer, Phase, Step
from workbench.core.result import INPUT_ARENA, OUTPUT_ARENA, SCRATCH_ARENA, Kind, Region
from workbench.core.units import round_up

ARENAS = (INPUT_ARENA, OUTPUT_ARENA, SCRATCH_ARENA)


class Schedule(Struct, frozen=True):
    """A phase, ready to be planned: its kernels' steps, and the form of every tensor."""

    name: str
    tokens: int
    values: dict[str, Any]
    """What run-time inputs hold at the point that the counters are for."""
    trace: Trace
    groups: list[list[Step]]
    forms: dict[str, WeightForm]
    activation_dtype: str | None
    """None in a hand-written sequence, where each buffer has a dtype and a place of its own."""


class Stored(Struct, frozen=True):
    """A tensor that needs a region."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    form: WeightForm


class _Life(Struct):
    """The values that one buffer holds in turn."""

    names: list[str]
    arena: str
    first: int
    last: int


def plan_buffers(schedule: Schedule, alignment: int, reuse: bool) -> tuple[Phase, list[Buffer]]:
    trace, lives = schedule.trace, _lives(schedule)
    if reuse and schedule.activation_dtype:
        _reuse_in_place(lives, schedule)
    buffers, heights, peaks = [], {}, {}
    for arena in ARENAS:
        members = [
            life for name, life in lives.items() if (life.arena, life.names[0]) == (arena, name)
        ]
        stored = [(trace.tensors[m.names[0]].shape, schedule.forms[m.names[0]]) for m in members]
        rows = [(m.first, m.last, extent(*s).size) for m, s in zip(members, stored, strict=True)]
        if reuse and arena == SCRATCH_ARENA:
            offsets = plan_arena(rows, alignment)
        else:
            offsets = _end_to_end((size for _, _, size in rows), alignment)
        ends = (offset + size for offset, (_, _, size) in zip(offsets, rows, strict=True))
        heights[arena] = round_up(max(ends, default=0), alignment)
        peaks[arena] = peak_bytes(rows, alignment)
        for life, (shape, form), offset in zip(members, stored, offsets, strict=True):
            buffers.append(_buffer(life, schedule.name, offset, shape, form))
    phase = Phase(
        schedule.name,
        schedule.tokens,
        tuple(buffer.name for buffer in buffers if buffer.arena == INPUT_ARENA),
        trace.outputs,
        heights[SCRATCH_ARENA],
        peaks[SCRATCH_ARENA],
        trace.unrunnable,
    )
    return phase, buffers


def _buffer(
    life: _Life, phase: str, offset: int, shape: tuple[int, ...], form: WeightForm
) -> Buffer:
    is_packed = not form.format.is_plain or form.format.element in SUB_BYTE_DTYPES
    return Buffer(
        name=life.names[0],
        phase=phase,
        arena=life.arena,
        offset=offset,
        size=extent(shape, form).size,
        dtype="uint8" if is_packed else form.format.element,
        format=form.format.name,
        first=life.first,
        last=life.last,
        shape=shape,
        form=form,
        overwritten_by=tuple(life.names[1:]),
    )


def _lives(schedule: Schedule) -> dict[str, _Life]:
    """A value needs memory only if a second kernel takes it, or the caller does."""
    trace, end = schedule.trace, len(schedule.groups) - 1
    lives: dict[str, _Life] = {}
    for index, group in enumerate(schedule.groups):
        for step in group:
            for operand in (*step.inputs.values(), *step.outputs):
                name = operand.tensor
                if name in lives:
                    lives[name].last = max(lives[name].last, index)
                elif trace.tensors[name].role == "input":
                    lives[name] = _Life(
                        [name], INPUT_ARENA, 0, end if name in trace.outputs else index
                    )
                elif name in trace.outputs:
                    lives[name] = _Life([name], OUTPUT_ARENA, index, end)
                elif trace.tensors[name].role == "value":
                    lives[name] = _Life([name], SCRATCH_ARENA, index, index)
    if schedule.activation_dtype is None:
        return lives
    return {n: v for n, v in lives.items() if v.arena != SCRATCH_ARENA or v.last > v.first}


def _reuse_in_place(lives: dict[str, _Life], schedule: Schedule) -> None:
    """Let an element overwrite the one that it is made from, if nothing else needs that."""

    def storage(name: str) -> object:
        shape, form = schedule.trace.tensors[name].shape, schedule.forms[name]
        return shape[-1:], form, extent(shape, form)

    for index, group in enumerate(schedule.groups):
        reads = [operand.tensor for step in group for operand in step.inputs.values()]
        for step in group:
            if shape_of(step.op) is not Shape.ELEMENTWISE and not step.op.endswith("_norm"):
                continue
            output = step.outputs[0]
            born = lives.get(output.tensor)
            if born is None or born.arena != SCRATCH_ARENA or born.first != index:
                continue
            for operand in step.inputs.values():
                old, new = operand.tensor, output.tensor
                dying = lives.get(old)
                if (
                    dying
                    and (dying.arena, dying.last, dying.names[-1]) == (SCRATCH_ARENA, index, old)
                    and reads.count(old) == 1
                    and operand.view.runs() == output.view.runs()
                    and storage(old) == storage(new)
                ):
                    dying.names.append(new)
                    dying.last, lives[new] = born.last, dying
                    break


def _end_to_end(sizes: Iterable[int], alignment: int) -> list[int]:
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end)
        end += round_up(size, alignment)
    return offsets


def plan_regions(
    stored: Iterable[Stored],
    buffers: Iterable[Buffer],
    alignment: int,
) -> tuple[Region, ...]:
    """Tensors one after another, then the arenas. Phases never overlap in time, and share them."""
    heights = dict.fromkeys(ARENAS, 0)
    for buffer in buffers:
        heights[buffer.arena] = max(heights[buffer.arena], buffer.offset + buffer.size)
    raw = WeightForm(plain_format("uint8"))
    arenas = (Stored(n, "activation", (round_up(h, alignment),), raw) for n, h in heights.items())
    rows = [*stored, *arenas]
    extents = [extent(row.shape, row.form) for row in rows]
    offsets = _end_to_end((each.size for each in extents), alignment)
    return tuple(
        Region(
            name=row.name,
            device=0,
            kind=row.kind,
            offset=offset,
            size=each.size,
            format=row.form.format.name,
            shape=row.shape,
            elements=prod(row.shape),
            padding_bytes=each.padding_bytes,
            form=row.form,
        )
        for row, each, offset in zip(rows, extents, offsets, strict=True)
    )
