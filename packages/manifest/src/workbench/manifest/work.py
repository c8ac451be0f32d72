"""The terms in which every cost rule is asked and answers."""

from collections.abc import Mapping
from math import prod
from typing import Any

from msgspec import Struct

from workbench.core.program import MatMul


class TensorArg(Struct, frozen=True):
    """A tensor as a cost rule sees it. `values` (nested lists) is given where contents matter."""

    shape: tuple[int, ...]
    dtype: str
    values: Any = None

    @property
    def elements(self) -> int:
        return prod(self.shape)


class Work(Struct, frozen=True):
    """What one call does, in elements, so that it can be priced in any stored format.

    By default every input is read whole and every output written whole. `reads` and `writes` give,
    by argument or output name, the distinct elements touched where that is not so; an input that
    is written appears in `writes`.

    `matmuls` are the products issued to a matrix unit, masked terms included, and `matmul_flops`
    is the part of `flops` that they do.
    """

    flops: int
    reads: Mapping[str, int] = {}
    writes: Mapping[str, int] = {}
    matmuls: tuple[MatMul, ...] = ()
    matmul_flops: int = 0
