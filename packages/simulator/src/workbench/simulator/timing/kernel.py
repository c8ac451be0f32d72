"""One kernel's time: its launch, then compute, DRAM and the host link, overlapped if possible."""

from typing import Literal, NamedTuple

from workbench.core.errors import WorkbenchError
from workbench.core.target import Target
from workbench.simulator.array import array_cycles
from workbench.simulator.timing.patterns import Bandwidths
from workbench.simulator.timing.tiling import Product, Tiled, Traffic, best_tiling
from workbench.simulator.timing.work import Work, padded_flops

Limit = Literal["compute", "memory", "link", "launch"]


class Cost(NamedTuple):
    """Modelled time and traffic. Every field adds up over kernels and passes."""

    seconds: float = 0
    floor_seconds: float = 0
    compute_seconds: float = 0
    memory_seconds: float = 0
    link_seconds: float = 0
    launch_seconds: float = 0
    ideal_compute_seconds: float = 0
    """The useful FLOPs at the peak rate."""
    dram_bytes: float = 0
    link_bytes: float = 0

    def plus(self, other: "Cost", times: float = 1) -> "Cost":
        return Cost(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def bound(self) -> Limit:
        parts: dict[Limit, float] = {
            "memory": self.memory_seconds,
            "compute": self.compute_seconds,
            "link": self.link_seconds,
            "launch": self.launch_seconds,
        }
        return max(parts, key=parts.__getitem__)


class Device:
    """Prices work on one target, each distinct piece of it once."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._bandwidths = Bandwidths(target)
        self._costs: dict[Work, Cost] = {}

    def cost(self, work: Work) -> Cost:
        if work not in self._costs:
            self._costs[work] = self._price(work)
        return self._costs[work]

    def _price(self, work: Work) -> Cost:
        target, flows = self._target, work.flows
        moved = sum(flow.traffic.size_bytes for flow in flows)
        written = sum(flow.written_bytes for flow in flows)
        swapped = sum(flow.absent * flow.traffic.size_bytes for flow in flows)
        sent = sum(flow.absent * flow.written_bytes for flow in flows)

        rate_dtype = target.rate_dtype(work.dtype)
        ideal = work.flops / target.compute.peak[rate_dtype]
        compute = self._compute_seconds(work, rate_dtype)
        slowdown = self._bandwidths.turnaround(written / moved if moved else 0)
        tiled = self._memory(work, swapped, compute / slowdown)
        memory = tiled.memory_seconds * slowdown
        link = self._link_seconds(max(swapped - sent, sent))
        busy = max(compute, memory) if tiled.overlaps else compute + memory
        launch = target.compute.launch_seconds
        floor = max(ideal, moved / target.memory.bandwidth)
        seconds = launch + max(busy, link, floor)
        return Cost(seconds, floor, compute, memory, link, launch, ideal, tiled.dram_bytes, swapped)

    def _compute_seconds(self, work: Work, rate_dtype: str) -> float:
        compute = self._target.compute
        issued = padded_flops(work.matmuls, compute.tile)
        if array := compute.array:
            cycles = sum(array_cycles(product, array) for product in work.matmuls)
            issued = max(issued, 2 * cycles * array.rows * array.columns * array.count)
        rate = compute.peak[rate_dtype] * compute.sustained.get(rate_dtype, 1)
        return max(issued + work.unpadded_flops, work.flops) / rate

    def _memory(self, work: Work, swapped_bytes: float, compute_seconds: float) -> Tiled:
        """What crosses the link passes through DRAM on its way."""
        bandwidths, compute = self._bandwidths, self._target.compute
        product = _product(work)
        others = [flow.traffic for flow in work.flows if not (product and flow.side)]
        others.append(Traffic(swapped_bytes))
        seconds = sum(traffic.size_bytes / bandwidths.of(traffic.runs) for traffic in others)
        moved = sum(traffic.size_bytes for traffic in others)
        if product is None:
            return Tiled(seconds, moved, True)
        sram = compute.sram or float("inf")
        tiled = best_tiling(product, compute.tile, sram, bandwidths, compute_seconds, seconds)
        return Tiled(tiled.memory_seconds + seconds, tiled.dram_bytes + moved, tiled.overlaps)

    def _link_seconds(self, size_bytes: float) -> float:
        target = self._target
        if size_bytes and not target.host.bandwidth:
            raise WorkbenchError(
                f"the build does not fit {target.name}, which has no host link to stream it over; "
                "give host.bandwidth in a target file, or compile a smaller build"
            )
        return size_bytes / (target.host.bandwidth or 1)


def _product(work: Work) -> Product | None:
    """The product that sets the tiling. In attention it is the queries times the keys."""
    if not work.matmuls:
        return None
    is_attention = len(work.matmuls) > 1
    main = work.matmuls[-2 if is_attention else 0]
    if 0 in (main.m, main.n, main.k):
        return None

    def traffic(side: str) -> Traffic:
        parts = [flow.traffic for flow in work.flows if flow.side == side] or [Traffic()]
        largest = max(parts, key=lambda part: part.size_bytes)
        return largest._replace(size_bytes=sum(part.size_bytes for part in parts))

    left, right, output = map(traffic, ("left", "right", "output"))
    if is_attention:  # Values lie beside the keys, and outputs beside the queries.
        left, right = (t._replace(element_bytes=2 * t.element_bytes) for t in (left, right))
    return Product(main.m, main.n, main.k, left, right, output, whole_k=is_attention)
