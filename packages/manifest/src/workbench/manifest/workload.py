"""Workloads: calls at the sizes of real models, and small ones that run in milliseconds."""

from typing import Any

from msgspec import Struct

from workbench.manifest.work import TensorArg

SMALL = "small example"


class Workload(Struct, frozen=True):
    """One call. `source` names the model that it comes from and the place in it."""

    source: str
    args: dict[str, Any]

    @property
    def is_small(self) -> bool:
        return self.source == SMALL


def row(source: str, /, **args: Any) -> Workload:
    return Workload(source, args)


def small(**args: Any) -> Workload:
    return Workload(SMALL, args)


def bf16(*shape: int) -> TensorArg:
    return TensorArg(shape, "bfloat16")


def fp32(*shape: int) -> TensorArg:
    return TensorArg(shape, "float32")


def holding(values: list[Any], dtype: str = "int32") -> TensorArg:
    """A tensor with these contents, given as nested lists."""
    shape: list[int] = []
    level: object = values
    while isinstance(level, list):
        shape.append(len(level))
        level = level[0] if level else 0
    return TensorArg(tuple(shape), dtype, values)
