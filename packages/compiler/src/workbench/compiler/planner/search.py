"""The search for a lower plan. It learns an order: what did not fit goes earlier next time."""

from collections.abc import Iterator, Sequence
from random import Random

from workbench.compiler.planner.greedy import first_fit, overlapping_pairs
from workbench.compiler.planner.lifetimes import Lifetime, compressed, height
from workbench.compiler.planner.skyline import Skyline

Round = tuple[list[int], int]
"""The best offsets so far, and the work that the last round took."""

_GREEDY_ROUNDS = 4
_GREEDY_PAIRS = 1_000_000
_SKYLINE_BUFFERS = 3000
"""Past this, a skyline's sets are too wide to be quick."""
_ATTEMPTS_PER_BUFFER = 30


def improve(buffers: Sequence[Lifetime], offsets: list[int], goal: int) -> Iterator[Round]:
    """Rounds of search for a plan no higher than `goal`. The caller stops once it has one."""
    for stage in (_reorder_greedily, _lower_the_ceiling):
        for found in stage(buffers, offsets, goal):
            offsets = found[0]
            yield found


def _reorder_greedily(buffers: Sequence[Lifetime], best: list[int], goal: int) -> Iterator[Round]:
    """First fit again, with what stuck out placed first. This mends all of a model's layers."""
    pairs = overlapping_pairs(buffers)
    order = sorted(range(len(buffers)), key=lambda member: -buffers[member][2])
    offsets = best
    for _ in range(_GREEDY_ROUNDS if pairs <= _GREEDY_PAIRS else 0):
        fits = [at + size <= goal for at, (_, _, size) in zip(offsets, buffers, strict=True)]
        order.sort(key=fits.__getitem__)
        offsets = first_fit(buffers, order)
        if height(buffers, offsets) < height(buffers, best):
            best = offsets
        yield best, 4 * len(buffers) + pairs // 2


def _lower_the_ceiling(buffers: Sequence[Lifetime], best: list[int], goal: int) -> Iterator[Round]:
    """Pack under ever lower ceilings, long-lived buffers first until failures say otherwise."""
    if len(buffers) > _SKYLINE_BUFFERS:
        return
    buffers = compressed(buffers)
    best_height = height(buffers, best)
    skyline = Skyline(buffers, best_height)
    # Integers and Random.random() give the same plan on every platform and version of Python.
    chance = Random(0).random
    priority = [(last - first + 1) ** 3 * size << 16 for first, last, size in buffers]
    for _ in range(_ATTEMPTS_PER_BUFFER * len(buffers)):
        order = sorted(range(len(buffers)), key=priority.__getitem__)
        attempt = skyline.pack(order, goal + (best_height - goal) * 3 // 4)
        if attempt.offsets:
            best, best_height = attempt.offsets, height(buffers, attempt.offsets)
        for member in attempt.stuck:
            priority[member] += priority[member] * int(chance() * 400) >> 8
        yield best, attempt.work * (1000 + len(buffers)) // 1000
