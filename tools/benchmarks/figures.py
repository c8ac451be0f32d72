"""What a benchmark reports, and how it takes times."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Figure:
    """One measured value, with the bound that it should keep, if it has one."""

    what: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def target(self) -> str:
        bounds = (("≥", self.at_least), ("≤", self.at_most))
        return ", ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)

    @property
    def met(self) -> bool:
        high_enough = self.at_least is None or self.value >= self.at_least
        return high_enough and (self.at_most is None or self.value <= self.at_most)


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result of one call, and the seconds that it took."""
    start = perf_counter()
    result = work()
    return result, perf_counter() - start


def best_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The least time of several calls: the one that other load disturbed least."""
    return min(timed(work)[1] for _ in range(repeats))
