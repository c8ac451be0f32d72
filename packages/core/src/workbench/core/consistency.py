"""Checks that a result read from a file holds together, so that its readers can trust it."""

from math import isfinite

from workbench.core.dtypes import DTYPES
from workbench.core.layout import WeightForm, extent
from workbench.core.program import Buffer
from workbench.core.result import CompileResult, Region

_MAX_COUNT = 1 << 100


def check_consistency(result: CompileResult) -> None:
    """Raise ValueError, naming the first thing that is wrong."""
    if result.format_version < 1:
        raise ValueError(f"there is no format version {result.format_version}")
    peak = result.target.compute.peak
    if not peak or not peak.keys() <= DTYPES.keys():
        raise ValueError("the target's peak rates are missing or name an unknown dtype")
    regions = {region.name: region for region in result.regions}
    if len(regions) != len(result.regions):
        raise ValueError("two regions share a name")
    for form in {row.form for rows in (result.regions, result.buffers) for row in rows}:
        check_form(form)
    end = 0
    for region in result.regions:
        if region.offset < end or region.end > _MAX_COUNT:
            raise ValueError(f"region {region.name!r} overlaps another or is out of range")
        end = region.end
        _check_size(region)
    kernel_counts = dict.fromkeys((phase.name for phase in result.phases), 0)
    for kernel in result.kernels:
        known = kernel.phase in kernel_counts and kernel.dtype in peak
        if not known or any(access.region not in regions for access in kernel.accesses):
            raise ValueError(f"kernel {kernel.name!r} names an unknown phase, dtype or region")
        timed = isfinite(kernel.seconds) and kernel.seconds >= 0 and kernel.intensity >= 0
        if not timed or max(kernel.flops, kernel.hardware_flops, kernel.bytes) > _MAX_COUNT:
            raise ValueError(f"kernel {kernel.name!r} has a figure out of range")
        kernel_counts[kernel.phase] += 1
    for buffer in result.buffers:
        arena = regions.get(buffer.arena)
        if arena is None or buffer.offset + buffer.size > arena.size:
            raise ValueError(f"buffer {buffer.name!r} lies outside its arena")
        if not buffer.first <= buffer.last < kernel_counts.get(buffer.phase, 0):
            raise ValueError(f"buffer {buffer.name!r} lives outside its phase")
        _check_size(buffer)


def check_form(form: WeightForm) -> None:
    stored = form.format
    named = {stored.element, stored.scale, stored.zero_point, stored.tensor_scale} - {None}
    if not named <= DTYPES.keys() or (stored.block is None) != (stored.scale is None):
        raise ValueError(f"format {stored.name!r} is malformed")


def _check_size(row: Region | Buffer) -> None:
    needed = extent(row.shape, row.form).size
    if needed > row.size:
        raise ValueError(f"{row.name!r} has {row.size} bytes where its form takes {needed}")
