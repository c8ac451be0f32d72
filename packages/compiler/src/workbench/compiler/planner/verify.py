"""Checks a memory plan in O(n log n). It shares no code with the planner, so no fault either."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from workbench.core.dtypes import element_size_bytes
from workbench.core.errors import WorkbenchError
from workbench.core.layout import extent
from workbench.core.program import Buffer
from workbench.core.result import CompileResult, Region


class PlanError(WorkbenchError):
    """A plan breaks a rule. The message names the buffers or regions, and their bytes."""


def verify_plan(
    buffers: Sequence[Sequence[int]], offsets: Sequence[int], alignment: int = 1
) -> None:
    """Check offsets for `(first, last, size)` buffers: aligned, and apart while live."""
    if len(offsets) != len(buffers):
        raise PlanError(f"there are {len(offsets)} offsets for {len(buffers)} buffers")
    _check_placement(buffers, offsets, alignment, lambda number: f"buffer {number}")


def verify_result(result: CompileResult) -> None:
    """Check a result's regions, its buffers, and that kernels touch only what is live."""
    alignment = result.target.memory.alignment
    regions = _checked_regions(result.regions, alignment)
    kernel_counts = {phase.name: len(result.phase_kernels(phase.name)) for phase in result.phases}
    groups: dict[tuple[str, str], list[Buffer]] = defaultdict(list)
    for buffer in result.buffers:
        _check_buffer(buffer, regions, kernel_counts.get(buffer.phase, 0))
        groups[buffer.phase, buffer.arena].append(buffer)
    for group in groups.values():
        _check_arena(group, alignment)
    for phase in kernel_counts:
        _check_accesses(result, phase, regions)


def _checked_regions(regions: Sequence[Region], alignment: int) -> dict[str, Region]:
    by_name: dict[str, Region] = {}
    ends: dict[int, int] = {}
    for region in regions:
        what, end = f"region {region.name!r}", ends.get(region.device, 0)
        if region.name in by_name:
            raise PlanError(f"{what} is listed twice")
        if region.offset < end:
            raise PlanError(f"{what} starts at {region.offset}, before the last one ends at {end}")
        if region.offset % alignment:
            raise PlanError(f"{what} at {region.offset} is not aligned to {alignment} bytes")
        _check_size(what, region)
        by_name[region.name], ends[region.device] = region, region.end
    return by_name


def _check_size(what: str, row: Region | Buffer) -> None:
    needed = extent(row.shape, row.form).size
    if row.size < needed:
        raise PlanError(f"{what} has {row.size} bytes, and its form takes {needed} bytes")


def _check_buffer(buffer: Buffer, regions: dict[str, Region], kernel_count: int) -> None:
    what, arena = f"buffer {buffer.name!r} of {buffer.phase}", regions.get(buffer.arena)
    if arena is None or buffer.offset + buffer.size > arena.size:
        raise PlanError(f"{what} ends at {buffer.offset + buffer.size}, outside {buffer.arena}")
    if not 0 <= buffer.first <= buffer.last < kernel_count:
        raise PlanError(f"{what} lives outside the phase's {kernel_count} kernels")
    _check_size(what, buffer)
    element_size_bytes(buffer.dtype)  # Refuses a view of a sub-byte type.


def _check_arena(buffers: Sequence[Buffer], alignment: int) -> None:
    _check_placement(
        [(buffer.first, buffer.last, buffer.size) for buffer in buffers],
        [buffer.offset for buffer in buffers],
        alignment,
        lambda number: f"buffer {buffers[number].name!r} of {buffers[number].phase}",
    )


def _check_accesses(result: CompileResult, phase: str, regions: dict[str, Region]) -> None:
    holders: dict[str, Buffer] = {}
    for buffer in result.buffers:
        for value in (buffer.name, *buffer.overwritten_by) if buffer.phase == phase else ():
            if holders.setdefault(value, buffer) is not buffer:
                raise PlanError(f"two buffers of {phase} hold {value!r}")
    for step, kernel in enumerate(result.phase_kernels(phase)):
        for access in kernel.accesses:
            if access.tensor == access.region and access.region in regions:
                continue
            holder = holders.get(access.tensor)
            if not (
                holder and holder.arena == access.region and holder.first <= step <= holder.last
            ):
                raise PlanError(
                    f"kernel {kernel.name!r} of {phase} touches {access.tensor!r}, "
                    f"which no live buffer of {access.region} holds"
                )


def _check_placement(
    buffers: Sequence[Sequence[int]],
    offsets: Sequence[int],
    alignment: int,
    name: Callable[[int], str],
) -> None:
    """Sweep through time. Live ranges are disjoint, so a new one can only hit its neighbours."""
    for number, offset in enumerate(offsets):
        if offset < 0 or offset % alignment:
            raise PlanError(f"{name(number)} at {offset} is not aligned to {alignment} bytes")
        if buffers[number][1] < buffers[number][0]:
            raise PlanError(f"{name(number)} dies before it is born")
    by_offset = sorted((n for n, row in enumerate(buffers) if row[2]), key=offsets.__getitem__)
    events = sorted(
        (buffers[number][dies], dies, rank)
        for rank, number in enumerate(by_offset)
        for dies in (0, 1)
    )
    live = _RankSet(len(by_offset))
    for step, dies, rank in events:
        live.toggle(rank)
        for below, above in () if dies else live.pairs_with(rank):
            lower, upper = by_offset[below], by_offset[above]
            if offsets[lower] + buffers[lower][2] > offsets[upper]:
                raise PlanError(
                    f"{name(lower)} and {name(upper)} are both live at step {step} "
                    f"and share byte {offsets[upper]}"
                )


class _RankSet:
    """A set of integers as a tree of 1024-bit words; a bit says that its subtree has members."""

    _WIDTH = 1024

    def __init__(self, size: int) -> None:
        self._levels: list[list[int]] = []
        while size > 1:
            size = -(-size // self._WIDTH)
            self._levels.append([0] * size)

    def toggle(self, member: int) -> None:
        for words in self._levels:
            member, bit = divmod(member, self._WIDTH)
            before = words[member]
            words[member] ^= 1 << bit
            if before and words[member]:
                return

    def pairs_with(self, member: int) -> list[tuple[int, int]]:
        """The member beside each of its two neighbours, the lower of a pair first."""
        pairs = (self._next(member, False), member), (member, self._next(member, True))
        return [(low, high) for low, high in pairs if low is not None and high is not None]

    def _next(self, member: int, upward: bool) -> int | None:
        def nearest(word: int) -> int:
            return (word & -word if upward else word).bit_length() - 1

        for depth, words in enumerate(self._levels):
            member, bit = divmod(member, self._WIDTH)
            if beyond := words[member] & (-2 << bit if upward else (1 << bit) - 1):
                member = member * self._WIDTH + nearest(beyond)
                for lower in reversed(self._levels[:depth]):
                    member = member * self._WIDTH + nearest(lower[member])
                return member
        return None
