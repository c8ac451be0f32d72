"""The compiled loops. Each takes rows cut into blocks of `width`, of which the last may be short.

An element type reaches them as numbers (a `Grid`, or a table of its values), so one compiled loop
serves every format. Indices are unsigned because numba's check for negative ones stops LLVM from
using vector instructions.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np

from workbench.core.codecs.elements import Array

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_ELEMENTS_PER_THREAD = 1 << 20
_EXPONENT, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF


class Grid(NamedTuple):
    """The values of an element type. An integer type has `mantissa_bits` of -1."""

    lowest: np.float32
    highest: np.float32
    smallest_normal: np.float32
    mantissa_bits: np.int32
    sign_bit: np.int32


def _compiled(function: _Kernel) -> _Kernel:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(_Kernel, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Neither the package nor the home folder can hold a cache.
        return cast(_Kernel, numba.njit(**options)(function))


def run(kernel: Callable[..., None], inputs: tuple[Array, ...], out: Array, *rest: object) -> None:
    """Call `kernel(*inputs, out, *rest)`, sharing the rows of a large input among threads."""
    # Read-only inputs, always: numba would otherwise compile once for each mix of the two kinds.
    views = [np.require(array, requirements="CA").view() for array in inputs]
    for view in views:
        view.flags.writeable = False
    rows = len(out)
    threads = min(numba.config.NUMBA_NUM_THREADS, views[0].size // _ELEMENTS_PER_THREAD, rows)
    if threads <= 1:
        kernel(*views, out, *rest)
        return

    def run_share(thread: int) -> None:
        share = slice(rows * thread // threads, rows * (thread + 1) // threads)
        kernel(*(view[share] for view in views), out[share], *rest)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run_share, range(threads)))


@_compiled
def _block(index: int, width: int, columns: int) -> tuple[np.uint64, np.uint64]:
    return np.uint64(index * width), np.uint64(min(index * width + width, columns))


@_compiled
def block_maxima(bits: Array, out: Array, width: int, flip: np.int32, keep: np.int32) -> None:
    """Each block's largest `(bits ^ flip) & keep`, or 0. Positive floats sort as their bits do."""
    for row in range(bits.shape[0]):
        for block in range(out.shape[1]):
            largest = np.int32(0)
            for column in range(*_block(block, width, bits.shape[1])):
                largest = max(largest, np.int32((bits[row, column] ^ flip) & keep))
            out[row, block] = largest


@_compiled
def _float_code(value: np.float32, grid: Grid) -> np.uint8:
    """Adding a power of two whose last bit is worth one step makes the hardware do the rounding."""
    dropped = np.int32(23 - grid.mantissa_bits & 31)
    lowest_binade = np.float32(grid.smallest_normal).view(np.int32)
    bits = np.float32(value).view(np.int32)
    size = min(np.int32(bits & _MAGNITUDE), np.float32(grid.highest).view(np.int32))
    binade = max(np.int32(size & _EXPONENT), lowest_binade)
    anchor = np.int32(binade + np.int32(dropped << 23))
    total = np.float32(np.int32(size).view(np.float32) + np.int32(anchor).view(np.float32))
    steps = np.int32(total.view(np.int32) - anchor)
    binades = np.int32(np.int32(binade - lowest_binade) >> 23)
    code = np.int32(steps + np.int32(binades * np.int32(1 << grid.mantissa_bits)))
    return np.uint8(code | np.int32(bits >> 31) & grid.sign_bit)


@_compiled
def round_blocks(
    values: Array, factors: Array, zeros: Array, out: Array, width: int, divide: bool, grid: Grid
) -> None:
    """Scale each block by its factor and round to nearest even, saturating."""
    for row in range(values.shape[0]):
        for block in range(factors.shape[1]):
            factor = factors[row, block]
            start, stop = _block(block, width, values.shape[1])
            if grid.mantissa_bits >= 0:
                for column in range(start, stop):
                    value = values[row, column]
                    out[row, column] = _float_code(
                        value / factor if divide else value * factor, grid
                    )
            else:
                zero = np.float32(zeros[row, block] if zeros.size else 0)
                for column in range(start, stop):
                    value = values[row, column]
                    whole = np.rint(value / factor if divide else value * factor) + zero
                    out[row, column] = np.int32(min(max(whole, grid.lowest), grid.highest))


@_compiled
def expand_blocks(
    codes: Array, factors: Array, zeros: Array, out: Array, width: int, table: Array
) -> None:
    """Look each code up, take off the block's zero point and multiply by its factor."""
    for row in range(codes.shape[0]):
        for block in range(factors.shape[1]):
            factor = factors[row, block]
            zero = np.float32(zeros[row, block] if zeros.size else 0)
            for column in range(*_block(block, width, codes.shape[1])):
                out[row, column] = (table[codes[row, column]] - zero) * factor
