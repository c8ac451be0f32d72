"""An ATen call as the op, operands and plain arguments of a step."""

from collections.abc import Callable
from math import isfinite
from typing import Any

import torch

from workbench.compiler.graph import COPY
from workbench.core.program import Operand
from workbench.perf_counter.tape import dtype_name

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
_FILLS = {"zeros": 0, "zero": 0, "empty": 0, "empty_strided": 0, "ones": 1, "full": 0, "fill": 0}
_COPIES = {"clone": "self", "_to_copy": "self", "lift_fresh_copy": "self", "copy": "src"}


def describe(
    op: Any, named: dict[str, Any], result: torch.Tensor, operand: Callable[[torch.Tensor], Operand]
) -> tuple[str, dict[str, Operand], dict[str, Any]]:
    """The out-of-place step for a call. All copies become one op, and so do all fills."""
    base = op.overloadpacket.__name__.removesuffix("_")
    if base == "fill" and isinstance(named["value"], torch.Tensor):
        base, named = "copy", {"src": named["value"]}
    if base in _COPIES:
        source = operand(named[_COPIES[base]])
        spread = Operand(source.tensor, source.view.expand(tuple(result.shape)))
        return COPY, {"self": spread}, {}
    fill = _FILLS.get(base.removeprefix("new_").removesuffix("_like"))
    if fill is not None:
        fill = named.get("fill_value", named.get("value", fill))
        full = {"size": result.shape, "fill_value": fill, "dtype": result.dtype}
        return "aten.full.default", {}, {key: plain_argument(value) for key, value in full.items()}
    inputs, attrs = {}, {}
    for name, value in named.items():
        if isinstance(value, torch.Tensor):
            inputs[name] = operand(value)
        elif name not in _PLACEMENT:
            attrs[name] = plain_argument(value)
    overload = op._overloadname
    if overload.endswith("out") and inputs.pop("out", None):
        overload = overload.removesuffix("out").removesuffix("_")
        overload = overload or ("Tensor" if hasattr(op.overloadpacket, "Tensor") else "default")
    return f"{op.namespace}.{base}.{overload}", inputs, attrs


def plain_argument(value: object) -> Any:
    """An argument as JSON can hold it."""
    if isinstance(value, list | tuple):
        return [plain_argument(item) for item in value]
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, float):
        return float(value) if isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)
