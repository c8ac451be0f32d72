"""Values: the kernels against the oracle, and both against gfloat and torchao."""

import os
import subprocess
import sys

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from support.formats import scaled_formats
from workbench.core import FORMATS, WorkbenchError, decode, encode, parse_format
from workbench.core.codecs import Parts, dequantize, oracle, quantize

MX = {
    "mxfp8": gfloat.formats.format_info_mxfp8_e4m3,
    "mxfp8:element=e5m2": gfloat.formats.format_info_mxfp8_e5m2,
    "mxfp6": gfloat.formats.format_info_mxfp6_e2m3,
    "mxfp6:element=e3m2": gfloat.formats.format_info_mxfp6_e3m2,
    "mxfp4": gfloat.formats.format_info_mxfp4_e2m1,
    "mxint8": gfloat.formats.format_info_mxint8,
}
SCALED = [name for name, row in FORMATS.items() if not row.is_plain]


def weights(*shape):
    chance = np.random.default_rng(0)
    sizes = np.exp2(chance.integers(-9, 3, (shape[0], 1)))
    return (chance.standard_normal(shape) * sizes).astype(np.float32)


def assert_same_as_oracle(values, format):
    ours, expected = quantize(values, format), oracle.quantize(values, format)
    for field, got, wanted in zip(Parts._fields, ours, expected, strict=True):
        assert (got is None) == (wanted is None), field
        if got is not None:
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), field
            assert got.tobytes() == wanted.tobytes(), field
    assert dequantize(ours, format).tobytes() == oracle.dequantize(expected, format).tobytes()


def awkward_values(element):
    """Each value of a gfloat type, each tie, and the float32 values on either side of those."""
    grid = np.array([gfloat.decode_float(element, code).fval for code in range(1 << element.k)])
    grid = np.unique(grid[np.isfinite(grid)]).astype(np.float32)
    points = np.concatenate((grid, (grid[1:] + grid[:-1]) / 2, [-0.0]), dtype=np.float32)
    ceiling = np.nextafter(np.float32(2 ** (element.emax + 1)), np.float32(0))
    near = (points, np.nextafter(points, -ceiling), np.nextafter(points, ceiling))
    return np.clip(np.concatenate((*near, [ceiling, -ceiling])), -ceiling, ceiling), grid[-1]


@pytest.mark.parametrize("name", MX)
def test_every_code_and_tie_against_the_oracle_and_gfloat(name):
    element = MX[name].etype
    points, largest = awkward_values(element)
    # Each point shares a block with the largest value, which holds the scale at 1.
    blocks = np.stack((points, np.full_like(points, largest)), axis=1)
    for power in (-140, -127, -20, 0, 100):
        assert_same_as_oracle(np.ldexp(blocks, power), parse_format(name))
    parts = quantize(blocks, parse_format(name))
    assert (parts.scales.view(np.uint8) == 127).all()
    rounded = [gfloat.round_float(element, float(point), sat=True) for point in points]
    codes = [gfloat.encode_float(element, value) for value in rounded]
    assert parts.codes.view(np.uint8)[:, 0].tolist() == codes


@pytest.mark.parametrize("name", MX)
def test_every_bit_pattern_decodes_as_in_gfloat(name):
    format, element = parse_format(name), MX[name].etype
    codes = np.arange(1 << element.k, dtype=np.uint8).reshape(-1, 1)
    scales = np.full(codes.shape, 4, ml_dtypes.float8_e8m0fnu)
    values = dequantize(Parts(codes.view(format.element), scales), format)
    expected = [4 * gfloat.decode_float(element, code).fval for code in range(len(codes))]
    np.testing.assert_array_equal(values[:, 0], expected)


@pytest.mark.parametrize("name", MX)
def test_blocks_equal_gfloat(name):
    values = weights(12, 32)
    expected = [
        gfloat.quantize_block(MX[name], row.astype(np.float64), gfloat.compute_scale_amax)
        for row in values
    ]
    np.testing.assert_array_equal(decode(encode(values, name)), expected)


@pytest.mark.parametrize("name", [name for name in MX if name != "mxint8"])
def test_mx_equals_torchao(name):
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    element = {
        "float6_e2m3fn": "fp6_e2m3",
        "float6_e3m2fn": "fp6_e3m2",
        "float4_e2m1fn": torch.float4_e2m1fn_x2,
    }.get(stored := parse_format(name).element) or getattr(torch, stored)
    values = weights(64, 256)
    scales, codes = (
        part.view(torch.uint8).numpy() for part in to_mx(torch.from_numpy(values), element, 32)
    )
    ours = quantize(values, parse_format(name))
    assert ours.scales.tobytes() == scales.tobytes()
    # torchao packs 4-bit codes as we do, and leaves 6-bit codes one to a byte.
    got = ours.codes.tobytes() if "fp6" in name else bytes(encode(values, name))[: codes.size]
    assert got == codes.tobytes()


def test_nvfp4_equals_torchao():
    import torch
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    tensor = torch.from_numpy(weights(64, 256))
    outer = per_tensor_amax_to_scale(tensor.abs().max())
    scales, codes = nvfp4_quantize(tensor, 16, outer)
    parts = (codes.view(torch.uint8), scales.view(torch.uint8), outer)
    assert bytes(encode(tensor.numpy(), "nvfp4")) == b"".join(p.numpy().tobytes() for p in parts)


@given(
    scaled_formats,
    arrays.arrays(
        np.float32,
        arrays.array_shapes(min_dims=1, max_dims=4, max_side=7),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False)
        | st.floats(-4, 4, width=32),
    ),
)
def test_any_format_and_values_against_the_oracle(format, values):
    assert_same_as_oracle(values, format)


@pytest.mark.parametrize("name", [*SCALED, "fp8:block=128x128", "int8:zero_point=true"])
def test_ragged_blocks_against_the_oracle(name):
    assert_same_as_oracle(weights(130, 301), parse_format(name))


@pytest.mark.parametrize("shape", [(1100, 2001), (1, 1 << 21)])
def test_inputs_large_enough_for_threads(shape):
    assert_same_as_oracle(weights(*shape), parse_format("mxfp8"))


def test_int4_by_hand():
    encoded = encode([-1.5, 0, 6, 1.25, 1.75], "int4")
    # The scale is 7.5 / 15 and the zero point 3. The last two are ties, and go to even.
    assert bytes(encoded) == bytes([0x30, 0x5F, 0x07]) + np.float16(0.5).tobytes() + b"\x03"
    assert decode(encoded).tolist() == [-1.5, 0, 6, 1, 2]


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf, 1e300])
def test_values_that_are_not_finite_are_refused(name, bad):
    with pytest.raises(WorkbenchError, match="NaN or infinite"):
        encode([1.0, bad], name)


@pytest.mark.parametrize("values", [["a"], [1j], [None]])
def test_values_that_are_not_real_are_refused(values):
    with pytest.raises(WorkbenchError, match="real numbers"):
        encode(values, "mxfp8")


def test_plain_formats_do_not_import_numba():
    code = (
        "import sys; from workbench.core import decode, encode;"
        "assert decode(encode([1.5], 'bf16'))[0] == 1.5; sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_works_where_no_cache_can_be_written():
    # With only this locator, and no folder given to it, numba finds no place for a cache.
    settings = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    code = (
        "from workbench.core import decode, encode; from workbench.core.codecs import kernels;"
        "assert decode(encode([1.5], 'mxfp8'))[0] == 1.5;"
        "assert kernels.round_blocks.stats.cache_path is None"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | settings)
