"""The planner's steps: cut the problem into pieces, plan each greedily, search on the tallest."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heapify, heapreplace

from workbench.compiler.planner.greedy import plan_greedily
from workbench.compiler.planner.lifetimes import Lifetime, checked, height, live_peak, spans
from workbench.compiler.planner.search import Round, improve

DEFAULT_EFFORT = 1_000_000
_CUTS = 4
"""How often a piece is cut again. Without a limit, nested lifetimes would take quadratic time."""
_NEAR_COST = 20
"""Within 1% of the bound there is little left to win, so work counts this many times over."""


@dataclass
class _Piece:
    """Buffers that can be planned on their own, from offset `base` up."""

    members: list[int]
    buffers: list[Lifetime]
    base: int
    offsets: list[int]

    @property
    def top(self) -> int:
        return self.base + height(self.buffers, self.offsets)


def peak_bytes(buffers: Iterable[Sequence[int]], alignment: int = 1) -> int:
    """The lower bound on a plan: the most bytes live at once, with sizes rounded to `alignment`."""
    return live_peak(checked(buffers, alignment))


def plan_arena(
    buffers: Iterable[Sequence[int]], alignment: int = 1, *, effort: int = DEFAULT_EFFORT
) -> list[int]:
    """An aligned offset for each `(first, last, size)`, in order; `last` is included.

    A search runs only where the greedy plan is above `peak_bytes`. `effort` bounds it in steps
    of a microsecond or two, never by the clock, so the same input always gives the same plan.
    """
    lifetimes = checked(buffers, alignment)
    members = [member for member, (_, _, size) in enumerate(lifetimes) if size]
    members.sort(key=lambda member: (lifetimes[member][0], -lifetimes[member][1]))
    pieces = list(_pieces(lifetimes, members, 0, _CUTS))
    _search(pieces, live_peak(lifetimes), effort)
    offsets = [0] * len(lifetimes)
    for piece in pieces:
        for member, offset in zip(piece.members, piece.offsets, strict=True):
            offsets[member] = piece.base + offset
    return offsets


def _pieces(
    lifetimes: list[Lifetime], members: list[int], base: int, cuts: int
) -> Iterator[_Piece]:
    """Buffers that last a whole span lose nothing at its bottom, and the rest may fall apart."""
    for span in spans(lifetimes, members):
        buffers = [lifetimes[member] for member in span]
        whole = (buffers[0][0], max(last for _, last, _ in buffers))
        lasting, top, stacked = 0, 0, []
        while cuts and lasting < len(span) and buffers[lasting][:2] == whole:
            stacked.append(top)
            top += buffers[lasting][2]
            lasting += 1
        if lasting:
            yield _Piece(span[:lasting], buffers[:lasting], base, stacked)
            yield from _pieces(lifetimes, span[lasting:], base + top, cuts - 1)
        else:
            yield _Piece(span, buffers, base, plan_greedily(buffers, len(lifetimes)))


def _search(pieces: list[_Piece], bound: int, effort: int) -> None:
    """Spend the effort, round by round, on whichever piece is tallest."""
    tallest = [(-piece.top, number) for number, piece in enumerate(pieces)]
    heapify(tallest)
    searches: dict[int, Iterator[Round]] = {}
    while tallest and effort > 0 and (top := -tallest[0][0]) > bound:
        number = tallest[0][1]
        piece = pieces[number]
        if number not in searches:
            searches[number] = improve(piece.buffers, piece.offsets, bound - piece.base)
        found = next(searches[number], None)
        if found is None:
            return
        offsets, work = found
        effort -= work * (_NEAR_COST if 100 * top <= 101 * bound else 1)
        if offsets is not piece.offsets:
            piece.offsets = offsets
            heapreplace(tallest, (-piece.top, number))
