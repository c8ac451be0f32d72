"""Chooses the tiles of a matrix product: the quickest among those that SRAM can hold."""

from itertools import product as combinations
from typing import NamedTuple

from workbench.simulator.timing.patterns import STREAM, Bandwidths, Matrix, Runs

_ACCUMULATOR_BYTES = 4


class Traffic(NamedTuple):
    """Bytes that a kernel moves once. With a `matrix`, their runs follow the tiling."""

    size_bytes: float = 0
    runs: Runs = STREAM
    matrix: Matrix | None = None
    is_flipped: bool = False
    """Whether the matrix is stored with its axes the other way round from the product's."""
    element_bytes: float = 2

    def seconds(self, high: int, wide: int, goes_across: bool, bandwidths: Bandwidths) -> float:
        walk = (wide, high, not goes_across) if self.is_flipped else (high, wide, goes_across)
        runs = self.matrix.walk(*walk) if self.matrix else self.runs
        return self.size_bytes / bandwidths.of(runs) if self.size_bytes else 0.0


class Product(NamedTuple):
    """An m × k `left` times a k × n `right`. Attention holds `whole_k` of its queries and keys."""

    m: int
    n: int
    k: int
    left: Traffic
    right: Traffic
    output: Traffic
    whole_k: bool = False


class Tiling(NamedTuple):
    """Tile sides, how often each input is read, and whether loads overlap compute."""

    m: int
    n: int
    k: int
    left_reads: int
    right_reads: int
    overlaps: bool


class Tiled(NamedTuple):
    memory_seconds: float
    dram_bytes: float
    overlaps: bool


def best_tiling(
    product: Product,
    tile: tuple[int, int, int],
    sram_bytes: float,
    bandwidths: Bandwidths,
    compute_seconds: float,
    other_seconds: float,
) -> Tiled:
    """The candidates do not depend on SRAM, so more of it can only add to the choice.

    `other_seconds` is the DRAM time of the kernel's other traffic. Candidates are tried in the
    order of their time at full bandwidth, until that bound is no better than the best so far.
    """
    left, right, output = product.left, product.right, product.output

    def elapsed(memory_seconds: float, overlaps: bool) -> float:
        loading = memory_seconds + other_seconds
        return max(loading, compute_seconds) if overlaps else loading + compute_seconds

    def bounded(t: Tiling) -> tuple[float, float, int, int, Tiling]:
        inputs = left.size_bytes * t.left_reads + right.size_bytes * t.right_reads
        moved = inputs + output.size_bytes
        return elapsed(moved / bandwidths.stream, t.overlaps), moved, -t.k, -t.n, t

    best, least = Tiled(0, 0, True), float("inf")
    for bound, moved, _, _, t in sorted(map(bounded, _tilings(product, tile, sram_bytes))):
        if bound >= least * (1 - 1e-12):
            break
        seconds = (  # The innermost loop runs along k.
            t.left_reads * left.seconds(t.m, t.k, True, bandwidths)
            + t.right_reads * right.seconds(t.k, t.n, False, bandwidths)
            + output.seconds(t.m, t.n, True, bandwidths)
        )
        if elapsed(seconds, t.overlaps) < least:
            best, least = Tiled(seconds, moved, t.overlaps), elapsed(seconds, t.overlaps)
    return best


def _tilings(product: Product, tile: tuple[int, int, int], sram_bytes: float) -> list[Tiling]:
    """An output tile stays until it is summed. The smallest tiling counts even if too large."""
    m, n, k = product.m, product.n, product.k
    depths = [k] if product.whole_k else _sides(k, tile[2], 4)
    found: list[Tiling] = []
    for high, wide, deep in combinations(_sides(m, tile[0], 2), _sides(n, tile[1], 2), depths):
        inputs = deep * (high * product.left.element_bytes + wide * product.right.element_bytes)
        spare = sram_bytes - high * wide * _ACCUMULATOR_BYTES - inputs
        if spare < 0 and found:
            continue
        across, down, overlaps = -(-n // wide), -(-m // high), spare >= inputs
        if deep < k:
            found.append(Tiling(high, wide, deep, across, down, overlaps))
        else:  # A whole strip of one input stays while the other passes.
            found.append(Tiling(high, wide, deep, 1, down if across > 1 else 1, overlaps))
            found.append(Tiling(high, wide, deep, across if down > 1 else 1, 1, overlaps))
    return found


def _sides(size: int, least: int, factor: int) -> list[int]:
    """From the matrix unit's own side up to the whole axis."""
    sides = []
    while least < size:
        sides.append(least)
        least *= factor
    return [*sides, size]
