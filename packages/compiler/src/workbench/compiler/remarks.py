"""What a result says beside its figures: the assumptions made, and what deserves a warning."""

from collections.abc import Iterable
from math import prod

from workbench.compiler.graph import EXPERT_OPS, ModelFacts, Trace
from workbench.compiler.passes.forms import FormatChoice
from workbench.compiler.source.quantization import Scheme
from workbench.core.result import Settings

_IDLE_SHARE = 0.05
"""A pooler or a spare layer is normal. More than this is a part that was not traced."""


def active_params(params: int, traces: Iterable[Trace]) -> int:
    """The parameters that one token meets: all but the experts that it is not routed to."""
    idle = {}
    for trace in traces:
        for step in trace.steps:
            for key in ("weight", "bias") if step.op in EXPERT_OPS else ():
                if (operand := step.inputs.get(key)) is not None:
                    experts, routed = operand.view.shape[0], step.inputs["expert_ids"].view.shape[1]
                    each = prod(trace.tensors[operand.tensor].shape) // experts
                    idle[operand.tensor] = each * max(experts - routed, 0)
    return params - sum(idle.values())


def notes(traces: dict[str, Trace], formats: FormatChoice) -> tuple[str, ...]:
    ops = {step.op for trace in traces.values() for step in trace.steps}
    found = []
    if ops.intersection(EXPERT_OPS):
        found.append(
            "Expert traffic is modelled: a pass reads the expected number of distinct experts, "
            "each token choosing uniformly and independently."
        )
    if "latent_attention" in ops:
        found.append("Latent attention caches latents and rope keys; decode absorbs the expansion.")
    if formats.checkpoint:
        found.append(f"Weight formats follow the checkpoint: {formats.checkpoint.description}.")
    return tuple(found)


def warnings(
    traces: dict[str, Trace], facts: ModelFacts, settings: Settings, scheme: Scheme | None
) -> tuple[str, ...]:
    found = []
    if scheme and scheme.unknown:
        found.append(f"the checkpoint's quantisation, {scheme.unknown}, is not known; flags apply")
    trained, context = facts.trained_context, settings.context
    if trained and context and context > trained:
        found.append(f"a context of {context:,} is beyond the model's trained length, {trained:,}")
    if facts.generates and "prefill" in traces and "decode" not in traces:
        found.append("no cache is kept between passes, so there is no decode phase")
    used = {name for trace in traces.values() for name in trace.tensors}
    sizes = {name: prod(weight.shape) for name, weight in facts.weights.items()}
    idle = {name: size for name, size in sizes.items() if name not in used}
    if sum(idle.values()) > _IDLE_SHARE * sum(sizes.values()):
        found.append(
            f"{sum(idle.values()):,} weights are placed but used by no phase, such as "
            f"{max(idle, key=idle.__getitem__)}; what they would compute is not counted"
        )
    decode = traces.get("decode")
    by_hand = {
        step.module
        for step in (decode.steps if decode else ())
        if step.op not in ("attention", "latent_attention", "kv_write", "state_write")
        and any(decode.tensors[o.tensor].role == "kv" for o in step.inputs.values() if decode)
    }
    if by_hand:
        found.append(
            f"{min(by_hand)} reads its cache with plain ops, which are counted over the whole "
            "context, masked or not; that cache is neither windowed nor paged"
        )
    return tuple(found)
