"""Turns copies and casts into views, wherever every consumer can take the view."""

from math import prod

from msgspec.structs import replace

from workbench.compiler.graph import COPY, Tensor, Trace, renamed_step
from workbench.core.dtypes import DTYPES
from workbench.core.program import Operand, Step
from workbench.core.views import TensorView, memory_order


def drop_copies(trace: Trace) -> Trace:
    steps: list[Step | None] = list(trace.steps)
    tensors, readers = dict(trace.tensors), trace.readers()
    writers = {o.tensor: index for index, step in enumerate(trace.steps) for o in step.outputs}

    def is_sole_reader(name: str) -> bool:
        return (
            tensors[name].role == "value" and len(readers[name]) == 1 and name not in trace.outputs
        )

    for index, step in enumerate(steps):
        source = _copied(step, tensors) if step else None
        if step is None or source is None:
            continue
        copy = step.outputs[0]
        old, new = tensors[source.tensor], tensors[copy.tensor]
        in_order = source.view.permute(memory_order(copy.view))
        narrows = DTYPES[new.dtype].bits < DTYPES[old.dtype].bits and old.role == "value"
        if not _same_kind(old.dtype, new.dtype):
            continue
        if copy.tensor in trace.outputs:
            # The result is kept, so its producer writes it directly.
            whole = in_order.is_contiguous and in_order.elements == prod(old.shape)
            if whole and old.role == "value" and source.tensor not in trace.outputs:
                for user in (writers[source.tensor], *readers[source.tensor]):
                    if live := steps[user]:
                        steps[user] = renamed_step(live, {source.tensor: copy.tensor})
                steps[index] = None
            continue
        if narrows and not is_sole_reader(source.tensor):
            continue
        users = readers[copy.tensor]
        rewired = [_through(steps[user], copy.tensor, source.tensor, in_order) for user in users]
        if None in rewired:
            continue
        for user, changed in zip(users, rewired, strict=True):
            steps[user] = changed
        steps[index] = None
        readers[source.tensor] = sorted({*readers[source.tensor], *users} - {index})
        if narrows:  # Kernels compute wide and round as they store.
            tensors[source.tensor] = replace(old, dtype=new.dtype)
    return trace.with_steps(filter(None, steps), tensors)


def _copied(step: Step, tensors: dict[str, Tensor]) -> Operand | None:
    """What a step copies, if that is all it does."""
    if step.op == COPY:
        return step.inputs["self"]
    if step.op == "aten.cat.default":
        parts = [operand for operand in step.inputs.values() if operand.view.elements]
        return parts[0] if len(parts) == 1 else None
    neutral = {"aten.mul.Tensor": 1, "aten.div.Tensor": 1, "aten.add.Tensor": 0}.get(step.op)
    if neutral is not None and step.attrs == {"other": neutral} and "self" in step.inputs:
        return step.inputs["self"]
    return None


def _same_kind(one: str, other: str) -> bool:
    return one == other or DTYPES[one].category == DTYPES[other].category == "float"


def _through(step: Step | None, copy: str, source: str, in_order: TensorView) -> Step | None:
    """`step`, reading the source in place of its copy; None if it cannot."""
    assert step is not None  # Readers come after the copy, and so are not yet dropped.
    inputs = dict(step.inputs)
    for key, operand in step.inputs.items():
        if operand.tensor == copy:
            view = in_order.compose(operand.view)
            if view is None:
                return None
            inputs[key] = Operand(source, view)
    return replace(step, inputs=inputs)
