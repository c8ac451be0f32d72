"""The shapes that ATen calls give, worked out once for each distinct call."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from workbench.core.views import TensorView
from workbench.perf_counter.tape import result_tensors

_Metadata = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class ShapeInference:
    """Most meta kernels are Python, and layers repeat."""

    def __init__(self) -> None:
        self._shapes: dict[object, tuple[bool, list[_Metadata]]] = {}

    def infer(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], named: dict[str, Any]
    ) -> Any:
        """New meta tensors for a call's results, each with a dense storage of its own."""
        key = (op, *((name, _signature(value)) for name, value in named.items()))
        if key not in self._shapes:
            result = op(*args, **kwargs)
            found = [(tuple(t.shape), t.stride(), t.dtype) for t in result_tensors(result)]
            if not found:
                return result
            self._shapes[key] = (isinstance(result, torch.Tensor), found)
        single, metadata = self._shapes[key]
        fresh = [
            torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            if _is_dense(shape, strides)
            else torch.empty(shape, dtype=dtype, device="meta")
            for shape, strides, dtype in metadata
        ]
        return fresh[0] if single else tuple(fresh)


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return TensorView(shape, strides).end == prod(shape)


def _signature(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return (value.shape, value.stride(), value.dtype)
    return tuple(value) if isinstance(value, list) else (type(value), value)
