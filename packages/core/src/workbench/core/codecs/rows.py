"""Rewriting some rows of a stored tensor in place, as a KV cache needs."""

from math import prod

import numpy as np
from numpy.typing import ArrayLike

from workbench.core.codecs.elements import Array, Bytes, read_elements, write_elements
from workbench.core.codecs.order import keeps_order, padded
from workbench.core.codecs.parts import quantize
from workbench.core.codecs.sections import sections
from workbench.core.codecs.tensors import fetch, store
from workbench.core.dtypes import dtype, packed_bytes
from workbench.core.errors import WorkbenchError
from workbench.core.layout import Shape, WeightForm


def store_rows(data: Bytes, shape: Shape, form: WeightForm, rows: ArrayLike, values: Array) -> None:
    """Write `values` to the given rows, numbered over all axes but the last (after folding).

    `data` starts as zeros, or comes from `store` with `fixed_tensor_scale`. No other row changes,
    unless the layout or the blocks mix rows: such a tensor is decoded and stored again as a whole.
    """
    layout, format, shape = form.layout, form.format, tuple(shape)
    count, length = prod(shape[: -layout.fold]), prod(shape[-layout.fold :])
    chosen = np.asarray(rows, np.intp).reshape(-1)
    is_inside = not chosen.size or 0 <= chosen.min() <= chosen.max() < count
    if values.size != chosen.size * length or not is_inside:
        raise WorkbenchError(
            f"cannot write {values.size} values to rows {chosen} of a tensor "
            f"with {count} rows of {length}"
        )
    if not values.size:
        return
    values = values.reshape(chosen.size, length)
    blocks_mix_rows = format.block and format.block[0] != 1 and not format.is_per_tensor
    if blocks_mix_rows or layout.transposed or not keeps_order(layout):
        whole = np.array(fetch(data, shape, form), order="C")
        whole.reshape(count, length)[chosen] = values
        store(whole, form, data, fixed_tensor_scale=True)
        return

    matrix = padded(values, (chosen.size, layout.storage_shape(shape)[-1]))
    parts = quantize(matrix, format, fixed_tensor_scale=True)
    is_shared = (False, format.is_per_tensor, format.is_per_tensor, True)
    writes = [
        (shared, part, name, section)
        for shared, part, (name, _, section, _) in zip(
            is_shared, parts, sections(data, shape, form), strict=True
        )
        if name and part is not None
    ]
    for shared, part, name, section in reversed(writes):  # What may be refused comes first.
        if shared:
            _write_shared(part, name, section)
        else:
            _write_rows(part, name, section, chosen, count)


def _write_shared(part: Array, name: str, section: Bytes) -> None:
    fixed = np.empty_like(section)
    write_elements(part, name, fixed)
    if section.any() and not np.array_equal(section, fixed):
        raise WorkbenchError(
            "cannot rewrite rows under a scale that was fitted to the whole tensor; "
            "store it with fixed_tensor_scale"
        )
    section[...] = fixed


def _write_rows(part: Array, name: str, section: Bytes, rows: Array, count: int) -> None:
    length = part.shape[-1]
    if length * dtype(name).bits % 8:  # Neighbouring rows share a byte.
        items = read_elements(section, name, count * length).reshape(count, length)
        items[rows] = part
        write_elements(items, name, section)
    else:
        packed = np.empty(packed_bytes(part.size, name), np.uint8)
        write_elements(part, name, packed)
        section.reshape(count, -1)[rows] = packed.reshape(len(rows), -1)
