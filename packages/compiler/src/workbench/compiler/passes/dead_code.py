"""Drops steps that nothing needs, and tensors that no step names."""

from msgspec.structs import replace

from workbench.compiler.graph import Trace


def drop_dead_code(trace: Trace) -> Trace:
    """A step with no output is there for its effect on a store, and stays."""
    needed, kept = set(trace.outputs), []
    for step in reversed(trace.steps):
        if not step.outputs or any(output.tensor in needed for output in step.outputs):
            kept.append(step)
            needed.update(operand.tensor for operand in (*step.inputs.values(), *step.outputs))
    tensors = {name: tensor for name, tensor in trace.tensors.items() if name in needed}
    return replace(trace, steps=tuple(reversed(kept)), tensors=tensors)
