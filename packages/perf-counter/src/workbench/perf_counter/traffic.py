"""Counting the distinct bytes that reads and writes reach."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from itertools import groupby

from msgspec import Struct

from workbench.core.views import TensorView, distinct_elements


class Touch(Struct, frozen=True, gc=False):
    """A read or write through one view of a storage. `view` counts in bytes."""

    storage: int
    view: TensorView
    part_bytes: int | None = None
    """How much of the view is reached, where that is not all of it."""
    picked_by: Hashable = None
    """What chose that part. Parts that were chosen differently are taken not to overlap."""


def distinct_bytes(touches: Collection[Touch]) -> int:
    """Over touches of one storage."""
    whole = [touch.view for touch in touches if touch.part_bytes is None]
    if len(touches) == len(whole) == 1 and whole[0].strides == (1,):
        return whole[0].elements
    if len(whole) == len(touches):
        return distinct_elements(whole)
    parts = sum(touch.part_bytes or 0 for touch in touches)
    within = distinct_elements([touch.view for touch in touches])
    return min(distinct_elements(whole) + parts, within)


def bytes_by_storage(touches: Iterable[Touch]) -> dict[int, int]:
    groups = defaultdict(set)
    for touch in touches:
        groups[touch.storage].add(touch)
    return {storage: distinct_bytes(group) for storage, group in groups.items()}


class FusedTraffic:
    """The traffic of many ops that run as one kernel."""

    def __init__(self) -> None:
        self._history: dict[int, list[tuple[bool, Touch]]] = defaultdict(list)
        """For each storage, in order: whether it was written, and where."""

    def add(self, reads: Iterable[Touch], writes: Iterable[Touch]) -> None:
        for is_write, touches in ((False, reads), (True, writes)):
            for touch in touches:
                self._history[touch.storage].append((is_write, touch))

    @property
    def storages(self) -> list[int]:
        return list(self._history)

    def read_bytes(self, storage: int) -> int:
        """What the kernel has already read or written, it does not read again."""
        total, held = 0, set[Touch]()
        for is_write, run in groupby(self._history[storage], key=lambda event: event[0]):
            fresh = {touch for _, touch in run} - held
            if fresh and not is_write:
                total += distinct_bytes(held | fresh) - distinct_bytes(held)
            held |= fresh
        return total

    def written_bytes(self, storage: int) -> int:
        return distinct_bytes({touch for is_write, touch in self._history[storage] if is_write})
