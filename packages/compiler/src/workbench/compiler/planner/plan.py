"""The planner's steps: cut time into spans, plan each greedily, search where that falls short."""

from collections.abc import Iterable, Sequence

from workbench.compiler.planner.greedy import plan_greedily
from workbench.compiler.planner.lifetimes import Lifetime, checked, height, live_peak, spans

DEFAULT_EFFORT = 2_000_000


def peak_bytes(buffers: Iterable[Sequence[int]], alignment: int = 1) -> int:
    """The lower bound on a plan: the most bytes live at once, with sizes rounded to `alignment`."""
    return live_peak(checked(buffers, alignment))


def plan_arena(
    buffers: Iterable[Sequence[int]], alignment: int = 1, *, effort: int = DEFAULT_EFFORT
) -> list[int]:
    lifetimes = checked(buffers, alignment)
    order = sorted((m for m, row in enumerate(lifetimes) if row[2]), key=lambda m: lifetimes[m][0])
    offsets = [0] * len(lifetimes)
    for member, offset in zip(order, plan_greedily([lifetimes[m] for m in order]), strict=True):
        offsets[member] = offset
    return offsets
