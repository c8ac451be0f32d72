"""The five counters, and what `count` returns."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import astuple

from workbench.core.errors import unknown
from workbench.core.program import COUNTERS

if TYPE_CHECKING:
    import polars


class Counters(Struct, frozen=True):
    """Exact counts of useful work, issued work, and compulsory traffic."""

    flops: int = 0
    hardware_flops: int = 0
    in_const_bytes: int = 0
    in_bytes: int = 0
    out_bytes: int = 0

    @property
    def bytes(self) -> int:
        return self.in_const_bytes + self.in_bytes + self.out_bytes

    @property
    def intensity(self) -> float:
        """FLOPs per byte."""
        return self.flops / self.bytes if self.bytes else 0.0


class OpCount(Counters, frozen=True, kw_only=True):
    """One call of one op. A backward op belongs to the module that made its forward op."""

    op: str
    module: str = ""
    backward: bool = False
    matmul_flops: int = 0
    """The part of `flops` that is matrix products and convolutions."""
    seconds: float | None = None
    """Measured, where the count was `timed`."""


def summed(rows: Iterable[Counters]) -> Counters:
    columns = zip(*(astuple(row)[: len(COUNTERS)] for row in rows), strict=True)
    return Counters(*map(sum, columns))


class Counts(Struct, frozen=True):
    """The ops of one call, in order. Views move nothing, and are left out."""

    ops: tuple[OpCount, ...]
    unpriced: dict[str, int]
    """How often each op with no rule was called. No figure includes these."""

    def __repr__(self) -> str:
        return f"Counts({len(self.ops)} ops, total={self.total}, unpriced={self.unpriced})"

    @property
    def total(self) -> Counters:
        return summed(self.ops)

    @property
    def by_op(self) -> dict[str, Counters]:
        groups = defaultdict(list)
        for row in self.ops:
            groups[row.op].append(row)
        return {name: summed(rows) for name, rows in groups.items()}

    @property
    def by_module(self) -> dict[str, Counters]:
        """Each module with all that it contains, so that the root, "", is the total."""
        groups = defaultdict(list)
        for row in self.ops:
            parts = row.module.split(".") if row.module else []
            for depth in range(len(parts) + 1):
                groups[".".join(parts[:depth])].append(row)
        return {path: summed(rows) for path, rows in groups.items()}

    def frame(self, by: Literal["call", "op", "module"] = "call") -> "polars.DataFrame":
        """`ops`, `by_op` or `by_module` as a table."""
        import polars

        counters = dict.fromkeys(COUNTERS, int)
        if by == "call":
            schema = {"op": str, "module": str, "backward": bool, **counters, "matmul_flops": int}
            schema["seconds"] = float
            rows = [tuple(getattr(row, column) for column in schema) for row in self.ops]
        elif by in ("op", "module"):
            schema, groups = {by: str, **counters}, self.by_op if by == "op" else self.by_module
            rows = [(name, *astuple(total)) for name, total in groups.items()]
        else:
            raise unknown("grouping", by, ("call", "op", "module"))
        return polars.DataFrame(rows, schema, orient="row")
