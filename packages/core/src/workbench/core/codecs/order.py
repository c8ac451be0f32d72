"""A layout's four steps, and their inverses, as moves of array elements."""

from math import prod

import numpy as np

from workbench.core.codecs.elements import Array
from workbench.core.layout import BlockOrder, Layout, Shape


def arrange(array: Array, layout: Layout) -> Array:
    """The elements in the order of memory, as one row, with zeros for padding."""
    return tiles_of(to_matrix(array, layout), layout).reshape(-1)


def unarrange(elements: Array, shape: Shape, layout: Layout) -> Array:
    """The inverse of `arrange`, for a tensor of that logical shape."""
    return from_matrix(from_tiles(elements, layout.storage_shape(shape), layout), shape, layout)


def to_matrix(array: Array, layout: Layout) -> Array:
    """Fold, transpose and pad: the matrix, or stack of them, that a format's blocks run over."""
    matrix = array.reshape(_folded(array.shape, layout))
    if layout.transposed and matrix.ndim > 1:
        matrix = matrix.swapaxes(-1, -2)
    return padded(matrix, layout.storage_shape(array.shape))


def from_matrix(matrix: Array, shape: Shape, layout: Layout) -> Array:
    matrix = matrix[corner(layout.matrix_shape(shape))]
    if layout.transposed and matrix.ndim > 1:
        matrix = matrix.swapaxes(-1, -2)
    return matrix.reshape(shape)


def tiles_of(matrix: Array, layout: Layout) -> Array:
    """A view of a padded matrix whose row-major order is the order of memory."""
    if keeps_order(layout):
        return matrix
    grid, axes = _grid(matrix.shape, layout)
    return matrix.reshape(grid).transpose(axes)


def from_tiles(elements: Array, storage_shape: Shape, layout: Layout) -> Array:
    if not keeps_order(layout):
        grid, axes = _grid(storage_shape, layout)
        elements = elements.reshape([grid[axis] for axis in axes]).transpose(np.argsort(axes))
    return elements.reshape(storage_shape)


def keeps_order(layout: Layout) -> bool:
    """Whether the tiles follow one another just as the padded matrix's rows do."""
    return layout.tile[0] == 1 and layout.block_order == BlockOrder.ROW_MAJOR


def padded(array: Array, shape: Shape, fill: float = 0) -> Array:
    if array.shape == shape:
        return array
    larger = np.full(shape, fill, array.dtype)
    larger[corner(array.shape)] = array
    return larger


def corner(shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(size) for size in shape)


def _folded(shape: Shape, layout: Layout) -> Shape:
    return (*shape[: -layout.fold], prod(shape[-layout.fold :]))


def _grid(shape: Shape, layout: Layout) -> tuple[Shape, tuple[int, ...]]:
    """(stack, tiles down, rows of a tile, tiles across, its columns), and their order in memory."""
    *stack, rows, columns = shape if len(shape) > 1 else (1, *shape)
    high, wide = layout.tile if len(shape) > 1 else (1, layout.tile[1])
    axes = (0, 1, 3, 2, 4) if layout.block_order == BlockOrder.ROW_MAJOR else (0, 3, 1, 2, 4)
    return (prod(stack), rows // high, high, columns // wide, wide), axes
