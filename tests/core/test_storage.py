"""Bytes: where the codecs put each element, scale and row."""

from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.formats import formats, forms, layouts, scaled_formats, shapes
from workbench.core import DTYPES, BlockOrder, Layout, WeightForm, WorkbenchError, parse_format
from workbench.core.codecs import (
    Parts,
    arrange,
    decode,
    dequantize,
    encode,
    fetch,
    pack,
    quantize,
    store,
    store_rows,
    unarrange,
    unpack,
)
from workbench.core.formats import plain_format
from workbench.core.layout import extent


def noise(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def as_matrix(values, layout):
    matrix = values.reshape((*values.shape[: -layout.fold], prod(values.shape[-layout.fold :])))
    return matrix.swapaxes(-1, -2) if layout.transposed and matrix.ndim > 1 else matrix


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(transposed=True), [1, 4, 7, 2, 5, 8, 3, 6, 9]),
        (Layout(tile=(1, 2)), [1, 2, 3, 0, 4, 5, 6, 0, 7, 8, 9, 0]),
        (Layout(fold=2, tile=(4, 4)), [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 0, 0]),
        (Layout(tile=(2, 2)), [1, 2, 4, 5, 3, 0, 6, 0, 7, 8, 0, 0, 9, 0, 0, 0]),
        (
            Layout(tile=(2, 2), block_order=BlockOrder.COLUMN_MAJOR),
            [1, 2, 4, 5, 7, 8, 0, 0, 3, 0, 6, 0, 9, 0, 0, 0],
        ),
    ],
)
def test_order_by_hand(layout, expected):
    values = np.arange(1, 10).reshape(3, 3)
    assert arrange(values, layout).tolist() == expected
    assert store(values, WeightForm(plain_format("uint8"), layout)).tolist() == expected


@given(shapes, layouts)
def test_arranging_then_unarranging_is_the_identity(shape, layout):
    values = np.arange(1, prod(shape) + 1).reshape(shape)
    flat = arrange(values, layout)
    assert flat.shape == (prod(layout.storage_shape(shape)),)
    assert sorted(flat[flat > 0]) == values.ravel().tolist()
    np.testing.assert_array_equal(unarrange(flat, shape, layout), values, strict=True)


@settings(max_examples=400)
@given(shapes, forms)
def test_a_form_fills_its_planned_bytes_and_keeps_the_formats_values(shape, form):
    values = noise(shape)
    data = store(values, form)
    assert data.shape == (extent(shape, form).size,)
    for junk in (0, 255):
        assert store(values, form, np.full_like(data, junk)).tobytes() == data.tobytes()
    assert pack(unpack(data, shape, form), shape, form).tobytes() == data.tobytes()
    fetched = fetch(data, shape, form)
    assert (fetched.shape, fetched.dtype) == (shape, np.float32)
    tight = decode(encode(as_matrix(values, form.layout), form.format))
    np.testing.assert_array_equal(as_matrix(fetched, form.layout), tight)


@given(shapes, scaled_formats, layouts)
def test_unpadded_parts_are_carried_over_exactly(shape, format, layout):
    form, values = WeightForm(format, layout), noise(shape)
    data = pack(quantize(as_matrix(values, layout), format), shape, form)
    with_padding = dequantize(unpack(data, shape, form), format)
    expected = dequantize(unpack(store(values, form), shape, form), format)
    np.testing.assert_array_equal(with_padding, expected)


@pytest.mark.parametrize("name", DTYPES)
def test_every_plain_dtype_round_trips(name):
    row = DTYPES[name]
    values = np.array([1, 1, 2, 4, 1] if row.category == "float" else [1, 0, 1, 1, 0])
    values = -values if row.category == "int" else values
    form = WeightForm(plain_format(name))
    data = store(values, form)
    assert data.size == -(-5 * row.bits // 8)
    fetched = fetch(data, (5,), form)
    assert fetched.tolist() == values.tolist()
    if row.category != "float" and row.bits >= 8:
        assert fetched.dtype == name


def test_six_bit_codes_and_memory_rows_by_hand():
    form = WeightForm(parse_format("mxfp6"), row_bytes=8)
    parts = Parts(np.array([1, 2, 3, 4, 63], np.uint8), np.array([2.0]))
    number = 1 | 2 << 6 | 3 << 12 | 4 << 18 | 63 << 24
    assert pack(parts, (5,), form).tobytes() == number.to_bytes(8, "little") + b"\x80" + bytes(7)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (Parts(np.zeros(4, np.uint8)), "takes scales of shape"),
        (Parts(np.zeros(5, np.uint8), np.ones(1)), r"codes of shape \[4\]"),
        (Parts(np.zeros(4, np.uint8), np.array([3.0])), "would change"),
        (Parts(np.full(4, 16, np.uint8), np.ones(1)), "do not fit the 4 bits"),
    ],
)
def test_parts_that_do_not_match_are_refused(parts, message):
    with pytest.raises(WorkbenchError, match=message):
        pack(parts, (4,), WeightForm(parse_format("mxfp4")))


def test_bytes_of_the_wrong_length_are_refused():
    with pytest.raises(WorkbenchError, match=r"takes 8 bytes .* given 7 bytes"):
        fetch(np.zeros(7, np.uint8), (4,), WeightForm(parse_format("bf16")))


@settings(max_examples=300)
@given(
    formats.filter(lambda format: format.block != (2, 3)),
    st.integers(1, 9),
    st.integers(1, 4),
    st.lists(st.integers(0, 5), unique=True, min_size=1),
)
def test_rows_written_piecemeal_equal_one_store(format, length, multiple, rows):
    shape, form = (2, 3, length), WeightForm(format, Layout(tile=(1, multiple)), 4)
    values, fresh = noise(shape), noise((len(rows), length), seed=1)
    data = np.zeros(extent(shape, form).size, np.uint8)
    store_rows(data, shape, form, range(6), values)
    store_rows(data, shape, form, rows, fresh)
    values.reshape(6, length)[rows] = fresh
    assert data.tobytes() == store(values, form, fixed_tensor_scale=True).tobytes()


def test_rows_of_a_tiled_tensor():
    form, values = WeightForm(parse_format("mxfp8:block=4"), Layout(tile=(4, 4))), noise((5, 6))
    data = store(values, form)
    values[3] = 7
    store_rows(data, (5, 6), form, [3], values[3])
    assert data.tobytes() == store(values, form).tobytes()


def test_rows_that_cannot_be_written_change_nothing():
    form = WeightForm(parse_format("fp8"))
    data = store(noise((2, 4)), form)
    before = data.tobytes()
    for rows, message in (([0], "fixed_tensor_scale"), ([2], "2 rows"), ([0, 1], "4 values")):
        with pytest.raises(WorkbenchError, match=message):
            store_rows(data, (2, 4), form, rows, noise(4))
    assert data.tobytes() == before
