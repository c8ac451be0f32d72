"""Decides how each tensor is stored: its format, and its layout on this target."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial

from msgspec import Struct

from workbench.compiler.graph import EXPERT_OPS, MODEL_DTYPE, Role, Trace, Weight
from workbench.compiler.source.quantization import Scheme
from workbench.core.dtypes import DTYPES
from workbench.core.errors import WorkbenchError
from workbench.core.formats import FORMATS, Format, plain_format
from workbench.core.layout import Layout, WeightForm
from workbench.core.program import Step
from workbench.core.target import Target

_CONVOLUTION = "aten.convolution.default"


class FormatChoice(Struct, frozen=True, dict=True):
    """The formats in force. The last of `exceptions` that matches a weight's name wins."""

    weight: Format
    kv: Format
    activation: Format
    exceptions: tuple[tuple[str, Format], ...] = ()
    checkpoint: Scheme | None = None

    @cached_property
    def unscaled(self) -> Format:
        """For what is too small or too exposed to quantise: vectors, inputs and outputs."""
        return self.activation if self.activation.is_plain else FORMATS["bf16"]

    def of_weight(self, name: str, weight: Weight, is_matrix: bool) -> Format:
        if DTYPES[weight.dtype].category != "float":
            return plain_format(weight.dtype)
        for pattern, chosen in reversed(self.exceptions):
            if matches(name, pattern):
                return chosen
        if not is_matrix:
            if weight.dtype != MODEL_DTYPE:
                return plain_format(weight.dtype)
            return self.weight if self.weight.is_plain else self.unscaled
        quantised = self.checkpoint.format_of(name, weight) if self.checkpoint else None
        return quantised or self.weight


def matches(name: str, pattern: str) -> bool:
    """A glob matches a weight by its name or its module's, with or without leading parts."""
    names = (name, name.rpartition(".")[0])
    return any(fnmatchcase(each, p) for each in names for p in (pattern, f"*.{pattern}"))


def weight_forms(
    weights: dict[str, Weight], traces: Iterable[Trace], formats: FormatChoice, target: Target
) -> dict[str, WeightForm]:
    """One form for each weight, whatever the number of its consumers."""
    for pattern, _ in formats.exceptions:
        if not any(matches(name, pattern) for name in weights):
            raise WorkbenchError(
                f"--encode {pattern!r} matches no weight; names look like "
                f"{next(iter(weights), '')!r} ('workbench regions' lists all)"
            )
    votes: dict[str, Counter[tuple[int, bool]]] = defaultdict(Counter)
    used: set[str] = set()
    for trace in traces:
        used |= trace.tensors.keys()
        for step in trace.steps:
            for name, orientation in _orientations(step, weights):
                votes[name][orientation] += 1
    forms, wanted, distinct = {}, target.layout, dict[WeightForm, WeightForm]()
    for name, weight in weights.items():
        is_matrix = name in votes or (name not in used and len(weight.shape) > 1)
        layout = Layout()
        if is_matrix:
            # The most common orientation wins; the others read the same bytes through a view.
            (fold, sums_along_rows), _ = (votes[name].most_common(1) or [((1, True), 0)])[0]
            transposed = sums_along_rows != (wanted.scale_axis == "reduction")
            layout = Layout(fold, transposed, wanted.weight_tile, wanted.block_order)
        chosen = formats.of_weight(name, weight, is_matrix)
        form = WeightForm(chosen, layout, target.memory.row_bytes)
        forms[name] = distinct.setdefault(form, form)  # Shared objects compare at once.
    return forms


def _orientations(step: Step, weights: dict[str, Weight]) -> list[tuple[str, tuple[int, bool]]]:
    """The matrices of a step: how many axes fold into a row, and if it sums along that row."""
    summed_axes = {}
    if step.op == "gemm":
        summed_axes = {
            "a": -1 - step.attrs.get("trans_a", 0),
            "b": step.attrs.get("trans_b", 0) - 2,
        }
    elif step.op in (*EXPERT_OPS, "latent_attention", "aten.embedding.default", _CONVOLUTION):
        summed_axes = {"weight": -1}
    found = []
    for key, axis in summed_axes.items():
        operand = step.inputs[key]
        shape = weights[operand.tensor].shape if operand.tensor in weights else ()
        if len(shape) > 1 and step.op == _CONVOLUTION:
            found.append((operand.tensor, (len(shape) - 1, True)))
        elif len(shape) > 1:
            found.append((operand.tensor, (1, operand.view.strides[axis] < shape[-1])))
    return found


def tensor_forms(
    trace: Trace, weights: dict[str, WeightForm], formats: FormatChoice, target: Target
) -> dict[str, WeightForm]:
    """The form of every tensor in a trace, given those of the weights."""
    form = cache(partial(_form, formats=formats, target=target))
    return {
        name: weights[name] if t.role == "weight" else form(t.dtype, t.role, name in trace.outputs)
        for name, t in trace.tensors.items()
    }


def _form(
    dtype: str, role: Role, is_output: bool, formats: FormatChoice, target: Target
) -> WeightForm:
    if role == "constant":
        is_float = DTYPES[dtype].category == "float"
        chosen = plain_format("float32" if is_float else dtype)
    elif role == "kv":
        chosen = formats.kv
    elif dtype != MODEL_DTYPE:
        chosen = plain_format(dtype)
    elif role == "value" and not is_output:
        chosen = formats.activation
    else:
        chosen = formats.unscaled
    is_padded = role in ("kv", "value") and dtype == MODEL_DTYPE and not is_output
    multiple = target.layout.activation_multiple if is_padded else 1
    return WeightForm(chosen, Layout(tile=(1, multiple)), target.memory.row_bytes)
