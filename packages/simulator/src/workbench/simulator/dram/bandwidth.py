"""Sustained bandwidth, from scheduling a sample of a pattern's requests."""

from functools import lru_cache
from itertools import islice
from numbers import Integral

from workbench.core.errors import WorkbenchError
from workbench.core.target import Dram, Target
from workbench.core.targets import dram_device
from workbench.simulator.dram.channel import Channel
from workbench.simulator.dram.traffic import AddressMap, Pattern, requests

_SAMPLE, _SAMPLE_PER_CHANNEL, _LARGEST_SAMPLE = 3072, 1024, 32768
_QUICK_SAMPLE = 1024
"""Requests behind a share of a target's bandwidth, of which one simulation asks a dozen."""


def dram_bandwidth(
    device: str | Dram,
    run_bytes: int = 4096,
    stride_bytes: int | None = None,
    write_fraction: float = 0.0,
    *,
    hashed: bool = False,
) -> float:
    """Modelled useful bytes a second, for runs that start `stride_bytes` apart, or at random.

    `hashed` spreads addresses over channels and banks. Answers are cached.
    """
    dram, pattern = dram_device(device), _pattern(run_bytes, stride_bytes, write_fraction)
    channels = 1 if hashed else dram.channels
    sample = min(max(_SAMPLE, _SAMPLE_PER_CHANNEL * channels), _LARGEST_SAMPLE)
    return _bandwidth(dram, pattern, hashed, sample)


def memory_efficiency(
    target: Target,
    run_bytes: int = 4096,
    stride_bytes: int | None = 4096,
    write_fraction: float = 0.0,
) -> float:
    """The modelled share of a target's `memory.bandwidth` that a pattern reaches."""
    memory, pattern = target.memory, _pattern(run_bytes, stride_bytes, write_fraction)
    if memory.dram is None:
        return memory.sustained
    device = dram_device(memory.dram)
    channels = 1 if memory.hashed else device.channels
    sample = min(_QUICK_SAMPLE * max(channels // 4, 1), _LARGEST_SAMPLE)
    reached = _bandwidth(device, pattern, memory.hashed, sample)
    return min(reached / device.peak_bandwidth, memory.sustained)


def _pattern(run_bytes: int, stride_bytes: int | None, write_fraction: float) -> Pattern:
    stride = 1 if stride_bytes is None else stride_bytes
    for name, size in (("run_bytes", run_bytes), ("stride_bytes", stride)):
        if not isinstance(size, Integral) or int(size) < 1:
            raise WorkbenchError(f"{name} must be a whole number from 1 up, not {size!r}")
    if not 0 <= write_fraction <= 1:
        raise WorkbenchError(f"write_fraction must be from 0 to 1, not {write_fraction!r}")
    return Pattern(int(run_bytes), None if stride_bytes is None else int(stride), write_fraction)


@lru_cache(maxsize=4096)
def _bandwidth(device: Dram, pattern: Pattern, hashed: bool, sample: int) -> float:
    addresses = AddressMap(device)
    locate = addresses.hashed if hashed else addresses.plain
    channels = [Channel(device) for _ in range(1 if hashed else device.channels)]
    now, useful_bytes = 0.0, 0
    for number, useful, is_write in islice(requests(device, pattern), sample):
        place = locate(number)
        now = channels[place[0]].offer(now, place, is_write)  # A full queue holds up the rest.
        useful_bytes += useful
    for channel in channels:
        channel.drain(now)
    cycles = max(channel.finish for channel in channels) - device.t_rp - device.t_rcd
    awake = 1 - device.t_rfc / device.t_refi
    return useful_bytes * (device.channels / len(channels)) * awake * device.clock / cycles
