"""Recognises attention over a KV store in models that spell it out: product, softmax, product.

Without this, scores for the whole context would pass through memory, masked or not.
"""

from typing import Any

from msgspec.structs import replace

from workbench.compiler.graph import COPY, Trace
from workbench.core.program import Operand, Step
from workbench.core.views import TensorView

_SCALINGS = {"aten.mul.Tensor": 1, "aten.div.Tensor": -1}
_SWAP_HEADS = (0, 2, 1, 3)


class _NoMatch(Exception):
    pass


def recognise_hand_attention(trace: Trace) -> Trace:
    matcher = _Matcher(trace)
    return trace.with_steps(matcher.rewritten(step) for step in trace.steps)


class _Matcher:
    def __init__(self, trace: Trace) -> None:
        self._tensors, self._producers = trace.tensors, trace.producers()

    def rewritten(self, step: Step) -> Step:
        if step.op != "gemm" or step.attrs or "bias" in step.inputs:
            return step
        try:
            return self._attention(step)
        except _NoMatch:
            return step

    def _attention(self, mixing: Step) -> Step:
        softmax = self._maker(mixing.inputs["a"])
        if softmax.op != "softmax" or softmax.attrs["dim"] != -1:
            raise _NoMatch
        v = self._store(mixing.inputs["b"])
        batch, keys, _, _ = v.view.shape
        queries = mixing.inputs["a"].view.shape[-2]
        scores = (
            batch,
            mixing.inputs["a"].view.elements // (batch * queries * keys),
            queries,
            keys,
        )
        inputs: dict[str, Operand] = {"v": v}
        attrs: dict[str, Any] = {"scale": 1.0}
        step = self._maker(softmax.inputs["x"])
        while step.op not in ("gemm", "aten.baddbmm.default"):
            step = self._maker(self._peel(step, scores, inputs, attrs))
        q, transposed_keys = self._scoring(step, scores, inputs, attrs)
        if "position" not in inputs:
            raise _NoMatch
        rank = len(transposed_keys.view.shape)
        plain_keys = transposed_keys.view.permute((*range(rank - 2), rank - 1, rank - 2))
        inputs["k"] = self._store(Operand(transposed_keys.tensor, plain_keys))
        inputs["q"] = _heads_third(q, scores)
        output = _heads_third(mixing.outputs[0], scores)
        return replace(mixing, op="attention", inputs=inputs, attrs=attrs, outputs=(output,))

    def _maker(self, operand: Operand) -> Step:
        """The step whose output this is, whole and in order."""
        step = self._producers.get(operand.tensor)
        if step is None or step.outputs[0].view.runs() != operand.view.runs():
            raise _NoMatch
        return step

    def _peel(
        self, step: Step, scores: tuple[int, ...], inputs: dict[str, Operand], attrs: dict[str, Any]
    ) -> Operand:
        """Take in one step between the scores and their softmax, and return what it changes."""
        other = step.inputs.get("other") or step.inputs.get("mask")
        if step.op in _SCALINGS and other is None:
            attrs["scale"] *= step.attrs["other"] ** _SCALINGS[step.op]
        elif other and step.op in ("aten.add.Tensor", "aten.masked_fill.Scalar"):
            mask = self._producers.get(other.tensor)
            while mask and mask.op == COPY:
                mask = self._producers.get(mask.inputs["self"].tensor)
            if mask and mask.op == "attention_mask":
                inputs |= mask.inputs
                attrs |= {k: v for k, v in mask.attrs.items() if k not in ("queries", "keys")}
            elif step.op == "aten.add.Tensor" and not step.attrs:
                _add_bias(other, step, scores, inputs, attrs)
            else:
                raise _NoMatch
        elif step.op != COPY:
            raise _NoMatch
        return step.inputs["self"]

    def _scoring(
        self, step: Step, scores: tuple[int, ...], inputs: dict[str, Operand], attrs: dict[str, Any]
    ) -> tuple[Operand, Operand]:
        """The queries and the transposed keys of the first product."""
        if bias := step.inputs.get("bias") or step.inputs.get("self"):
            _add_bias(bias, step, scores, inputs, attrs)
        if step.attrs.keys() - {"alpha", "beta"} or step.attrs.get("beta", 1) != 1:
            raise _NoMatch
        attrs["scale"] *= step.attrs.get("alpha", 1)
        a, b = ("a", "b") if step.op == "gemm" else ("batch1", "batch2")
        return step.inputs[a], step.inputs[b]

    def _store(self, operand: Operand) -> Operand:
        """The whole store that `operand` presents, heads second, directly or through a copy."""
        if operand.tensor in self._producers:
            copy = self._maker(operand)
            operand = copy.inputs["self"] if copy.op == COPY else operand
        store = self._tensors[operand.tensor]
        if store.role != "kv" or len(store.shape) != 4:
            raise _NoMatch
        whole = store.whole(operand.tensor)
        batch, rows, heads, width = store.shape
        sharing = max(operand.view.elements // whole.view.elements, 1)
        row, sequence = heads * width, rows * heads * width
        shared = TensorView((batch, heads, sharing, rows, width), (sequence, width, 0, row, 1))
        if operand.view.offset or operand.view.runs() != shared.runs():
            raise _NoMatch
        return whole


def _add_bias(
    bias: Operand,
    step: Step,
    scores: tuple[int, ...],
    inputs: dict[str, Operand],
    attrs: dict[str, Any],
) -> None:
    """One bias can be taken, if nothing scales it afterwards."""
    view = bias.view.expand(step.outputs[0].view.shape).reshape(scores)
    if view is None or "bias" in inputs or attrs["scale"] != 1:
        raise _NoMatch
    inputs["bias"] = Operand(bias.tensor, view)


def _heads_third(operand: Operand, scores: tuple[int, ...]) -> Operand:
    view = operand.view.reshape((*scores[:3], operand.view.shape[-1]))
    if view is None:
        raise _NoMatch
    return Operand(operand.tensor, view.permute(_SWAP_HEADS))
