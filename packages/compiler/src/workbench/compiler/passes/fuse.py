"""Groups steps into kernels.

A kernel has at most one heavy step, which comes first, and then any light ones that can work on
its results while they are still on chip. Steps are only grouped, never changed, so fusion alters
no FLOP, and since a kernel counts each byte once it never adds one.
"""

from enum import Enum
from functools import cache
from math import prod

from workbench.compiler.graph import Trace
from workbench.core.program import Step
from workbench.manifest.aten import aten_rule

MAX_EPILOGUE_ROW = 256
"""The longest row that a product's epilogue can reduce: it has to lie within one output tile."""


class Shape(Enum):
    """How an op's outputs depend on its inputs."""

    ELEMENTWISE = "each on the matching element"
    LOCAL = "each on a few elements near by"
    ROWWISE = "each on a whole row"
    HEAVY = "in a way that needs a kernel of its own"


_NAMED_SHAPES = {
    "aten.embedding.default": Shape.HEAVY,
    "gated_activation": Shape.ELEMENTWISE,
    "attention_mask": Shape.LOCAL,
    "apply_rope": Shape.LOCAL,
    "rope": Shape.LOCAL,
    "silu_and_mul": Shape.LOCAL,
    "rms_norm": Shape.ROWWISE,
    "layer_norm": Shape.ROWWISE,
    "softmax": Shape.ROWWISE,
}
_CATEGORY_SHAPES = {
    "pointwise": Shape.ELEMENTWISE,
    "movement": Shape.LOCAL,
    "factory": Shape.LOCAL,
    "gather": Shape.ROWWISE,
    "reduction": Shape.ROWWISE,
}


@cache
def shape_of(op: str) -> Shape:
    rule = aten_rule(op)
    return _NAMED_SHAPES.get(op) or _CATEGORY_SHAPES.get(rule.category if rule else "", Shape.HEAVY)


def fuse(trace: Trace) -> list[list[Step]]:
    groups: list[list[Step]] = []
    home: dict[str, int] = {}
    stores = trace.with_role("kv", "state").keys()
    anchored: set[int] = set()
    for step in trace.steps:
        taken = [operand.tensor for operand in step.inputs.values()]
        # A step that reads a store may not move: it would pass the write to it.
        is_light = shape_of(step.op) is not Shape.HEAVY and stores.isdisjoint(taken)
        # Only the latest of a step's producers can take it: all the others have run by then.
        latest = max([home.get(name, -1) for name in taken], default=-1) if is_light else -1
        if latest < 0 or not _can_follow(step, groups[latest]):
            latest = len(groups)
            groups.append([])
        if not is_light:
            anchored.add(latest)
        groups[latest].append(step)
        for output in step.outputs:
            home[output.tensor] = latest
    return _sink(groups, anchored)


def _can_follow(step: Step, group: list[Step]) -> bool:
    shape = shape_of(step.op)
    if shape_of(group[0].op) is not Shape.HEAVY or shape is Shape.LOCAL:
        return True
    if shape is Shape.ROWWISE:
        return _row_length(step) <= MAX_EPILOGUE_ROW
    # An epilogue sees each result once, so it cannot spread one over a larger output.
    made = {output.tensor for member in group for output in member.outputs}
    taken = [operand.view.elements for operand in step.inputs.values() if operand.tensor in made]
    return max(taken) == step.outputs[0].view.elements


def _row_length(step: Step) -> int:
    shape = max((o.view for o in step.inputs.values()), key=lambda view: view.elements).shape or (
        1,
    )
    axes = step.attrs.get("dim", -1 if step.op in _NAMED_SHAPES else None)
    if axes in (None, []):
        return prod(shape)
    return prod(shape[axis] for axis in (axes if isinstance(axes, list) else [axes]))


def _sink(groups: list[list[Step]], anchored: set[int]) -> list[list[Step]]:
    """A light group that feeds only light steps of one later group becomes part of that."""
    takers: dict[str, list[tuple[int, Step]]] = {}
    for index, group in enumerate(groups):
        for step in group:
            for operand in step.inputs.values():
                takers.setdefault(operand.tensor, []).append((index, step))
    moved_to: dict[int, int] = {}
    for index in reversed(range(len(groups))):
        group = groups[index]
        if index in anchored:
            continue
        uses = [use for s in group for o in s.outputs for use in takers.get(o.tensor, ())]
        later = {moved_to.get(at, at) for at, _ in uses if at != index}
        if len(later) != 1 or any(shape_of(step.op) is Shape.HEAVY for _, step in uses):
            continue
        target = groups[into := later.pop()]
        is_heavy = shape_of(target[0].op) is Shape.HEAVY
        if is_heavy and any(shape_of(step.op) is Shape.ROWWISE for step in group):
            continue
        target[is_heavy:is_heavy] = group
        groups[index], moved_to[index] = [], into
    return [group for group in groups if group]
