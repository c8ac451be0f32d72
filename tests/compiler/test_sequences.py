"""Hand-written sequences."""

import pytest

from support.reference import ROOT
from workbench.compiler import compile_model
from workbench.core import WorkbenchError

EXAMPLE = ROOT / "docs" / "examples" / "dequant-gemm-softmax.toml"
RAW = {"buffer": "raw", "shape": [64], "dtype": "uint8", "role": "input"}


def softmax(x, outputs=("y",)):
    return {"op": "softmax", "args": {"x": x}, "outputs": list(outputs)}


def test_the_example_has_typed_views_of_a_byte_arena():
    result = compile_model(EXAMPLE)
    buffers = {b.name: (b.arena, b.dtype, b.shape, b.size) for b in result.buffers}
    assert buffers["packed"] == ("arena.input", "uint8", (576,), 576)
    assert buffers["x"] == ("arena.input", "bfloat16", (4, 32), 256)
    assert buffers["weight"] == ("arena.scratch", "bfloat16", (16, 32), 1024)
    counted = [(k.name, k.flops, k.in_bytes, k.out_bytes) for k in result.kernels]
    assert counted == [
        ("dequantise", 512, 576, 1024),
        ("project", 2 * 4 * 16 * 32 + 64, 256 + 1024 + 32, 128),
        ("normalise", 5 * 64, 128, 128),
    ]


def test_overlapping_slices_count_each_byte_once():
    a = {"buffer": "raw", "shape": [2, 4], "dtype": "fp32"}
    b = {"buffer": "raw", "offset": 24, "shape": [4, 2], "dtype": "bf16"}
    result = compile_model([RAW, {"op": "gemm", "args": {"a": a, "b": b}, "outputs": ["d"]}])
    assert result.kernels[0].in_bytes == 40


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (
            [{"buffer": "t", "shape": [4], "dtype": "fp32"}, softmax("t")],
            r"step 1 \(softmax\): buffer 't' is read before it is written: 16 bytes .* 0 bytes",
        ),
        (
            [RAW, softmax({"buffer": "raw", "offset": 48, "size": 32, "dtype": "fp32"})],
            "ends at byte 80, but buffer 'raw' has 64 bytes",
        ),
        (
            [RAW, softmax({"buffer": "raw", "offset": 2, "size": 8, "dtype": "fp32"})],
            "buffer 'raw' at byte 2 is misaligned",
        ),
        (
            [RAW, softmax({"buffer": "raw", "size": 8, "shape": [4], "dtype": "fp32"})],
            "takes 16 bytes, but the slice of buffer 'raw' has 8 bytes",
        ),
        (
            [
                RAW,
                {"buffer": "y", "shape": [4], "dtype": "fp32"},
                softmax({"buffer": "raw", "dtype": "fp32"}),
            ],
            "is 64 bytes .* given 16 bytes of buffer 'y'",
        ),
        ([RAW, softmax({"buffer": "raw", "dtype": "int4"})], "int4 is a 4-bit type"),
        ([RAW | {"dtype": "uint1"}, softmax("raw")], "uint1 is a 1-bit type"),
        ([RAW, softmax("rwa")], "did you mean 'raw'"),
        ([RAW, softmax("raw")], "x is uint8"),
        ([RAW, {"op": "softmx"}], "did you mean 'softmax'"),
        ([RAW], "from 1 to"),
    ],
)
def test_a_bad_sequence_names_the_step_the_buffer_and_the_sizes(items, message):
    with pytest.raises(WorkbenchError, match=message):
        compile_model(items)
