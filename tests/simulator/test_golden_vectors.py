"""Sequences run from stored bytes, dumps, and the check of a device's dump."""

import json

import numpy as np
import pytest
import torch

from support.reference import ROOT
from workbench.compiler import compile_model
from workbench.core import WorkbenchError
from workbench.manifest import TensorArg, entries
from workbench.manifest.examples import example_inputs
from workbench.simulator.run import Machine
from workbench.simulator.run.dump import compare_dump, dumping


@pytest.mark.parametrize("op", entries(), ids=lambda op: op.name)
def test_every_implemented_entry_runs_from_stored_bytes(op, tmp_path):
    rows = [row for row in op.workloads if row.is_small]
    assert rows
    for row in rows:
        args = example_inputs(op, row)
        tensors = {name: arg for name, arg in row.args.items() if isinstance(arg, TensorArg)}
        metadata = {spec.name for spec in op.inputs if spec.metadata}
        buffers = {
            name: {"shape": arg.shape, "dtype": arg.dtype}
            | ({"values": arg.values} if name in metadata else {"role": "input"})
            for name, arg in tensors.items()
        }
        results = {f"result.{name}": arg for name, arg in op.bind(row.args).outputs.items()}
        buffers |= {
            n: {"shape": a.shape, "dtype": a.dtype, "role": "output"} for n, a in results.items()
        }
        step = {"op": op.name, "args": row.args | {n: n for n in tensors}, "outputs": list(results)}
        machine = Machine(compile_model({"buffers": buffers, "steps": [step]}).save(tmp_path / "b"))
        found = machine.execute("sequence", {n: args[n] for n in tensors if n not in metadata})
        expected = dict(zip(results, op.reference(**args), strict=True))
        expected |= {name: args[name] for name in op.writes if name in tensors}
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            torch.testing.assert_close(found[name], values.to(found[name].dtype), rtol=0, atol=0)


@pytest.fixture
def example(tmp_path):
    """The example's build and its dump, after a run whose answer is checked by hand."""
    build = compile_model(ROOT / "docs/examples/dequant-gemm-softmax.toml").save(tmp_path / "build")
    random = np.random.default_rng(0)
    q, scale = random.integers(-127, 128, (16, 32), np.int8), np.full(16, 2**-8, np.float32)
    x = random.integers(-4, 5, (4, 32)) / 4
    packed = np.concatenate([q.view(np.uint8).ravel(), scale.view(np.uint8)])
    machine = Machine(build)
    with dumping(machine, ["*"], tmp_path / "dump"):
        probs = machine.execute("sequence", {"x": x, "packed": packed, "bias": np.zeros(16)})[
            "probs"
        ]
    assert np.allclose(probs, torch.tensor(x @ q.T / 256).softmax(-1), atol=0.01)
    return build, tmp_path / "dump"


def flip(dump, kernel, byte, bit):
    (vectors,) = (
        each["vectors"] for each in json.loads((dump / "dump.json").read_text())["passes"]
    )
    vector = next(v for v in vectors if (v["kernel"], v["direction"]) == (kernel, "output"))
    data = bytearray((dump / vector["file"]).read_bytes())
    data[byte] ^= 1 << bit
    (dump / vector["file"]).write_bytes(data)
    return vector["address"] + byte


def test_one_flipped_bit_is_traced_to_its_kernel_element_and_address(example):
    build, dump = example
    assert compare_dump(Machine(build), dump).difference is None
    address = flip(dump, "project", byte=2 * (16 + 3), bit=0)
    found = compare_dump(Machine(build), dump).difference
    assert (found.kernel, found.tensor, found.element, found.address) == (
        "project",
        "logits",
        (1, 3),
        address,
    )


def test_a_tolerance_forgives_a_last_bit_and_not_a_sign(example):
    build, dump = example
    flip(dump, "project", byte=0, bit=0)
    assert compare_dump(Machine(build), dump, rtol=0.01).difference is None
    address = flip(dump, "normalise", byte=11, bit=7)
    found = compare_dump(Machine(build), dump, rtol=0.01).difference
    assert (found.kernel, found.element, found.address) == ("normalise", (0, 5), address - 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"project"', '"other"', "no such thing"),
        ('"0.0', '"../0.0', "not a file beside it"),
        ("[", "", "damaged"),
    ],
)
def test_a_dump_that_does_not_fit_is_named(old, new, message, example):
    build, dump = example
    (dump / "dump.json").write_text((dump / "dump.json").read_text().replace(old, new))
    with pytest.raises(WorkbenchError, match=message):
        compare_dump(Machine(build), dump)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "is missing"),
        ({"y": 1}, "unknown input 'y'"),
        ({"packed": np.zeros(575, np.uint8)}, r"\[575\], and must fit uint8 \[576\]"),
        ({"packed": np.full(576, 300)}, "must fit uint8"),
    ],
)
def test_a_wrong_input_is_named(inputs, message, example):
    with pytest.raises(WorkbenchError, match=message):
        Machine(example[0]).execute("sequence", inputs)
