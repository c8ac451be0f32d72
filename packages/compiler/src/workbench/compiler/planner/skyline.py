"""Packing under a ceiling, from the bottom up, with backtracking.

The skyline is the height filled so far at each step. In a valley of it, either a buffer that fits
between the walls is laid on the floor, or the floor is raised to the lower wall and the bytes in
between are wasted. A step can afford to waste only what the ceiling leaves over its live bytes.

Sets of buffers are bits of one integer and the skyline is two linked lists, so a state is a few
immutable values and going back to one costs nothing.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import or_
from typing import NamedTuple

from workbench.compiler.planner.lifetimes import Lifetime

_DEAD_ENDS = 40
"""An attempt gives up after this many: its fault then lies deeper than backtracking reaches."""

_Side = tuple[int, int, "_Side"] | tuple[int, int, None]
"""The skyline beside a stretch: the neighbour's far edge, its height, and what lies beyond."""


class Attempt(NamedTuple):
    """Offsets, or else the buffers left over where the best try got stuck; and the work done."""

    offsets: list[int] | None
    stuck: list[int]
    work: int


class Skyline:
    """Packs buffers whose steps count from 0, under ceilings lower than `limit`."""

    def __init__(self, buffers: Sequence[Lifetime], limit: int) -> None:
        self._buffers = buffers
        self._steps = max(last for _, last, _ in buffers) + 1
        self._limit = limit
        # One integer holds a field for each step's spare bytes, under a guard bit. One subtraction
        # then charges a range of steps, and an overdrawn step shows as a cleared guard.
        self._field_bits = limit.bit_length() + 1
        fields = (1 << self._field_bits * step for step in range(self._steps))
        self._ones = ones = [0, *accumulate(fields)]
        self._guards = ones[-1] << self._field_bits - 1
        self._live = sum(size * (ones[last + 1] - ones[first]) for first, last, size in buffers)

    def pack(self, order: Sequence[int], ceiling: int) -> Attempt:
        """Try to fit under `ceiling`. Of the buffers that fit a valley, the last in order wins."""
        buffers, ones, guards = self._buffers, self._ones, self._guards
        start_from, end_by = self._masks(order)
        offsets = [0] * len(buffers)
        unplaced, barred = (1 << len(buffers)) - 1, 0
        spare = guards + ceiling * ones[-1] - self._live
        start, stop, floor = 0, self._steps, 0
        left: _Side = (start, self._limit, None)
        right: _Side = (stop, self._limit, None)
        trail = []
        work, dead_ends, fewest_left, stuck = len(buffers), 0, len(buffers) + 1, 0

        while unplaced:
            work += 1
            if left[2] and left[1] == floor:
                start, _, left = left
            elif right[2] and right[1] == floor:
                stop, _, right = right
            elif right[2] and right[1] < floor:
                left, start = (start, floor, left), stop
                stop, floor, right = right
            elif left[2] and left[1] < floor:
                right, stop = (stop, floor, right), start
                start, floor, left = left
            elif fitting := unplaced & start_from[start] & end_by[stop] & ~barred:
                rank = fitting.bit_length() - 1
                first, last, size = buffers[order[rank]]
                offsets[order[rank]], end = floor, last + 1
                otherwise = (left, start, stop, floor, right, unplaced, barred | 1 << rank, spare)
                trail.append((first, end, otherwise))
                unplaced ^= 1 << rank
                barred &= start_from[end] | end_by[first]
                if end < stop:
                    right = (stop, floor, right)
                if first > start:
                    right, stop = (end, floor + size, right), first
                else:
                    stop, floor = end, floor + size
            else:
                wall = min(left[1], right[1])
                spare -= (wall - floor) * (ones[stop] - ones[start])
                overdrawn = guards & ~spare
                if not overdrawn:
                    floor = wall
                    barred &= start_from[stop] | end_by[start]
                    continue
                if unplaced.bit_count() < fewest_left:
                    step = overdrawn.bit_length() // self._field_bits - 1
                    fewest_left = unplaced.bit_count()
                    stuck = unplaced & ~(start_from[step + 1] | end_by[step])
                # Choices that never touched this valley cannot mend it.
                while trail and (trail[-1][0] > stop or trail[-1][1] < start):
                    trail.pop()
                dead_ends += 1
                if dead_ends > _DEAD_ENDS or not trail:
                    return Attempt(None, [order[rank] for rank in _bits(stuck)], work)
                left, start, stop, floor, right, unplaced, barred, spare = trail.pop()[2]
        return Attempt(offsets, [], work)

    def _masks(self, order: Sequence[int]) -> tuple[list[int], list[int]]:
        """For each edge between steps: the buffers wholly after it, and those wholly before."""
        starts, ends = [0] * (self._steps + 1), [0] * (self._steps + 1)
        for rank, member in enumerate(order):
            first, last, _ = self._buffers[member]
            starts[first] |= 1 << rank
            ends[last + 1] |= 1 << rank
        return list(accumulate(reversed(starts), or_))[::-1], list(accumulate(ends, or_))


def _bits(mask: int) -> list[int]:
    found = []
    while mask:
        found.append(mask.bit_length() - 1)
        mask ^= 1 << found[-1]
    return found
