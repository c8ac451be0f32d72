"""A kernel as the timing model sees it: arithmetic, and traffic sorted by how it is walked."""

from math import prod
from typing import NamedTuple

from workbench.core.layout import extent
from workbench.core.program import Access, Buffer, CacheUse, Kernel, MatMul, Operand, Step
from workbench.core.result import CompileResult, Region
from workbench.core.units import round_up
from workbench.simulator.timing import patterns
from workbench.simulator.timing.patterns import STREAM, Matrix, Runs
from workbench.simulator.timing.tiling import Traffic

_LEFT_KEYS = ("a", "x", "q", "input")
_RIGHT_KEYS = ("b", "weight")


class Flow(NamedTuple):
    """One access. `side` is its place in the kernel's product: left, right, output or none."""

    side: str
    traffic: Traffic
    written_bytes: int
    absent: float
    """The share of it that is on the host."""
    bytes_per_cached_token: float


class Work(NamedTuple):
    """All that a kernel's time depends on, without names, so that repeated layers are equal."""

    flops: int
    unpadded_flops: int
    """The part of `hardware_flops` that is not the matrix unit's padded products."""
    dtype: str
    matmuls: tuple[MatMul, ...]
    flows: tuple[Flow, ...]
    cache: CacheUse | None

    def with_cache(self, tokens: int) -> "Work":
        """The same kernel with this many tokens cached, or as many as its stores hold."""
        if self.cache is None or len(self.matmuls) < 2:
            return self
        more = min(tokens, self.cache.limit) - self.cache.tokens
        *projections, scores, mix = self.matmuls
        keys = max(scores.n + more, 1)
        flows = []
        for flow in self.flows:
            size = max(flow.traffic.size_bytes + more * flow.bytes_per_cached_token, 0)
            flows.append(flow._replace(traffic=flow.traffic._replace(size_bytes=size)))
        return self._replace(
            flops=max(self.flops + more * self.cache.flops_per_token, 0),
            unpadded_flops=self.unpadded_flops * keys // max(scores.n, 1),
            matmuls=(
                *projections,
                MatMul(scores.count, scores.m, keys, scores.k),
                MatMul(mix.count, mix.m, mix.n, keys),
            ),
            flows=tuple(flows),
        )


def padded_flops(matmuls: tuple[MatMul, ...], tile: tuple[int, int, int]) -> int:
    return sum(2 * p.count * prod(map(round_up, (p.m, p.n, p.k), tile)) for p in matmuls)


class Describer:
    """Describes the kernels of one phase."""

    def __init__(self, result: CompileResult, phase: str) -> None:
        self._tile = result.target.compute.tile
        self._stored: dict[str, Region | Buffer] = {r.name: r for r in result.regions}
        for buffer in result.buffers:
            if buffer.phase == phase:
                self._stored |= dict.fromkeys((buffer.name, *buffer.overwritten_by), buffer)

    def work(self, kernel: Kernel, absent: tuple[float, ...]) -> Work:
        uses: dict[str, tuple[Step, str, Operand]] = {}
        for step in reversed(kernel.steps):
            uses |= {output.tensor: (step, "", output) for output in step.outputs}
            uses |= {operand.tensor: (step, key, operand) for key, operand in step.inputs.items()}
        flows = tuple(
            self._flow(kernel, access, share, uses.get(access.tensor))
            for access, share in zip(kernel.accesses, absent, strict=True)
        )
        unpadded = max(kernel.hardware_flops - padded_flops(kernel.matmuls, self._tile), 0)
        return Work(kernel.flops, unpadded, kernel.dtype, kernel.matmuls, flows, kernel.cache)

    def _flow(
        self, kernel: Kernel, access: Access, absent: float, use: tuple[Step, str, Operand] | None
    ) -> Flow:
        traffic = Traffic(access.read_bytes + access.written_bytes)
        stored = self._stored.get(access.tensor)
        if stored is None or use is None:
            return Flow("", traffic, access.written_bytes, absent, 0)
        step, key, operand = use
        matrix = Matrix.of(stored.shape, stored.form)
        traffic = traffic._replace(element_bytes=matrix.element_bytes)
        is_store = isinstance(stored, Region) and stored.kind == "kv"
        side = _side(kernel, step, key, is_store)
        if side and len(kernel.matmuls) == 1 and len(stored.shape) > 1:
            traffic = traffic._replace(matrix=matrix, is_flipped=_is_flipped(side, use, stored))
        else:
            traffic = traffic._replace(runs=_runs(step, operand, stored, access, is_store))
        growth = 0.0
        if is_store and (cache := kernel.cache):
            rows, size = cache.tokens, access.read_bytes
            growth = size / rows if rows else stored.size / max(cache.limit, 1)
        return Flow(side, traffic, access.written_bytes, absent, growth)


def _side(kernel: Kernel, step: Step, key: str, is_store: bool) -> str:
    """The heavy step leads its kernel. In attention, keys and values are the right-hand side."""
    if not kernel.matmuls:
        return ""
    if not key:
        return "output"
    if step is not kernel.steps[0]:
        return ""
    if key in _LEFT_KEYS:
        return "left"
    is_right = key in _RIGHT_KEYS if len(kernel.matmuls) == 1 else is_store or key in ("k", "v")
    return "right" if is_right else ""


def _is_flipped(side: str, use: tuple[Step, str, Operand], stored: Region | Buffer) -> bool:
    """The left side has k along its rows, and the right side has n, unless they are flipped."""
    step, key, operand = use
    if side == "output":
        return False
    k_along_rows = True
    if step.op == "gemm":
        is_transposed = bool(step.attrs.get(f"trans_{key}"))
        axis = -1 if is_transposed == (side == "right") else -2
        k_along_rows = operand.view.strides[axis] < stored.shape[-1]
    return (k_along_rows != stored.form.layout.transposed) == (side == "right")


def _runs(
    step: Step, operand: Operand, stored: Region | Buffer, access: Access, is_store: bool
) -> Runs:
    shape, form = stored.shape, stored.form
    if is_store:
        return patterns.pages(shape, form) if "block_table" in step.inputs else STREAM
    is_whole = operand.view.elements >= prod(shape)
    if is_whole and len(shape) > 1 and 0 < 2 * access.read_bytes < extent(shape, form).size:
        return patterns.gathered_rows(shape, form)
    return STREAM if is_whole else patterns.view_runs(operand.view, form)
