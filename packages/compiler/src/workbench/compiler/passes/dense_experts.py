"""Recognises routed experts in models that send every token to every expert, mostly as zeros.

Zeros are followed from the router's top-k to the products that take them. The activations keep the
model's dense shape; the FLOPs and weights of the unrouted pairs drop out.
"""

from msgspec.structs import replace

from workbench.compiler.graph import COPY, Trace
from workbench.core.program import Operand, Step

_KEEP_ZEROS = (COPY, "aten.mul.Tensor", "gated_activation", "dense_experts")
_TOKENS_FIRST = (1, 0, 2)


def recognise_dense_experts(trace: Trace) -> Trace:
    producers, steps = trace.producers(), []
    routed: dict[str, Operand] = {}
    """For each value that is zero wherever a token is not routed: the experts chosen."""
    for step in trace.steps:
        carried = (routed[o.tensor] for o in step.inputs.values() if o.tensor in routed)
        chosen = next(carried, None)
        if chosen and step.op == "gemm" and _is_per_expert(step, chosen, trace):
            step = _as_experts(step, chosen)
        if chosen := (chosen if step.op in _KEEP_ZEROS else _router_choice(step, producers)):
            routed[step.outputs[0].tensor] = chosen
        steps.append(step)
    return trace.with_steps(steps)


def _router_choice(step: Step, producers: dict[str, Step]) -> Operand | None:
    """The indices in sigmoid(scatter(all −inf, indices, scores))."""
    if step.op != "aten.sigmoid.default":
        return None
    scatter = producers.get(step.inputs["self"].tensor)
    if scatter is None or scatter.op != "aten.scatter.src":
        return None
    ground = producers.get(scatter.inputs["self"].tensor)
    return scatter.inputs["index"] if ground and ground.attrs.get("fill_value") == "-inf" else None


def _is_per_expert(step: Step, chosen: Operand, trace: Trace) -> bool:
    a, weight = step.inputs["a"].view.shape, trace.tensors[step.inputs["b"].tensor]
    is_stack = weight.role == "weight" and len(weight.shape) == len(a) == 3
    is_bare = not step.attrs and "bias" not in step.inputs
    return is_stack and is_bare and a[:2] == (weight.shape[0], chosen.view.shape[0])


def _as_experts(step: Step, chosen: Operand) -> Step:
    def permuted(operand: Operand, order: tuple[int, ...]) -> Operand:
        return Operand(operand.tensor, operand.view.permute(order))

    inputs = {
        "x": permuted(step.inputs["a"], _TOKENS_FIRST),
        "weight": permuted(step.inputs["b"], (0, 2, 1)),
        "expert_ids": chosen,
    }
    outputs = (permuted(step.outputs[0], _TOKENS_FIRST),)
    return replace(step, op="dense_experts", inputs=inputs, outputs=outputs)
