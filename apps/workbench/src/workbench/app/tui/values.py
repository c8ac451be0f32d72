"""A weight's decoded values, summed up for showing."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workbench.core.codecs import fetch
from workbench.core.errors import WorkbenchError
from workbench.core.image import open_image
from workbench.core.result import CompileResult, Region

MAX_ELEMENTS = 1 << 30
BINS = 960
_CORNER = 32
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Values:
    """`counts` is a histogram of the finite values, from `low` to `high`."""

    corner: list[list[float]]
    counts: list[int]
    low: float
    high: float
    mean: float
    deviation: float
    zeros: int
    not_finite: int


def decoded_values(result: CompileResult, folder: Path, region: Region) -> Values:
    if not 0 < region.elements <= MAX_ELEMENTS:
        raise WorkbenchError(f"only regions of 1 to {MAX_ELEMENTS:,} elements are decoded here")
    image, _ = open_image(result, folder)
    data = np.frombuffer(image, np.uint8, region.size, region.offset)
    matrix = np.atleast_2d(fetch(data, region.shape, region.form))
    matrix = matrix.reshape(-1, matrix.shape[-1])
    pieces = np.array_split(matrix, min(-(-matrix.size // _CHUNK), len(matrix)))

    def finite(piece: np.ndarray) -> np.ndarray:
        wide = piece.astype(np.float64)
        return np.asarray(wide[np.isfinite(wide)])

    count = zeros = 0
    low, high, total, squares = np.inf, -np.inf, 0.0, 0.0
    for piece in map(finite, pieces):
        count, zeros = count + piece.size, zeros + int((piece == 0).sum())
        low, high = piece.min(initial=low), piece.max(initial=high)
        total, squares = total + piece.sum(), squares + np.square(piece).sum()
    if not count:
        raise WorkbenchError(f"{region.name} holds no finite value")
    counts = np.sum([np.histogram(finite(piece), BINS, (low, high))[0] for piece in pieces], axis=0)
    mean = total / count
    return Values(
        corner=matrix[:_CORNER, :_CORNER].astype(np.float64).tolist(),
        counts=counts.tolist(),
        low=float(low),
        high=float(high),
        mean=float(mean),
        deviation=float(max(squares / count - mean**2, 0) ** 0.5),
        zeros=zeros,
        not_finite=matrix.size - count,
    )
