"""Dtypes, units, formats, and the bytes that they add up to."""

import pytest
from hypothesis import given

from support.formats import formats
from workbench.core import (
    FLOAT8_DTYPES,
    Layout,
    WeightForm,
    WorkbenchError,
    dtype,
    element_size_bytes,
    parse_format,
)
from workbench.core.layout import extent
from workbench.core.units import parse_bytes, parse_rate, parse_seconds, show_bytes, show_seconds


def test_dtypes():
    assert dtype("torch.BFloat16") is dtype("bf16")
    assert {"float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"} == FLOAT8_DTYPES
    assert [element_size_bytes(name) for name in ("bool", "fp16", "complex64")] == [1, 2, 8]
    with pytest.raises(WorkbenchError, match="int4 is a 4-bit type"):
        element_size_bytes("int4")


def test_units():
    assert [parse_bytes(text) for text in ("512M", "512 mib", "2KB")] == [2**29, 2**29, 2000]
    assert [parse_rate(text) for text in ("4.8TB/s", "1 GHz", "2e3")] == [4.8e12, 1e9, 2000]
    assert [parse_seconds(text) for text in ("5us", "5 µs", "1.5ms")] == [5e-6, 5e-6, 1.5e-3]
    assert [show_bytes(1023), show_bytes(3 << 29)] == ["1023 B", "1.50 GiB"]
    assert show_seconds(0.0025) == "2.50 ms"


@pytest.mark.parametrize("text", ["", "-1", "GiB", "1e999", "nan", "1,5G"])
def test_bad_size(text):
    with pytest.raises(WorkbenchError, match="cannot read"):
        parse_bytes(text)


@given(formats)
def test_a_formats_name_parses_to_itself(format):
    assert parse_format(format.name) == format == parse_format(f" {format.name.upper()}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mxpf8", "did you mean"),
        ("bf16:block=8", "no parameters"),
        ("mxfp8:block=0", "block must be"),
        ("mxfp8:block=8,group=8", "twice"),
        ("mxfp8:element=e2m1", "cannot stand in"),
        ("mxint8:zero_point=true", "no zero point"),
    ],
)
def test_bad_format(text, message):
    with pytest.raises(WorkbenchError, match=message):
        parse_format(text)


@pytest.mark.parametrize(
    ("shape", "name", "row_bytes", "size"),
    [
        ((4, 128), "mxfp8:block=8", 32, 576),
        ((128, 128), "mxfp8:block=8", 32, 18_432),
        ((4, 8), "mxfp8:block=8", 32, 64),
        ((3, 33), "mxfp4", 1, 50 + 6),
        ((3, 33), "nvfp4", 1, 50 + 9 + 4),
        ((3, 129), "int4", 1, 194 + 12 + 3),
        ((2, 130, 5), "fp8:block=128x128", 1, 1300 + 16),
        ((), "fp8", 1, 1 + 4),
    ],
)
def test_sizes_by_hand(shape, name, row_bytes, size):
    assert extent(shape, WeightForm(parse_format(name), row_bytes=row_bytes)).size == size


def test_padding_to_tiles():
    form = WeightForm(parse_format("bf16"), Layout(transposed=True, tile=(4, 8)))
    assert form.layout.storage_shape((9, 5)) == (8, 16)
    assert extent((9, 5), form).padding_bytes == 2 * (128 - 45)
