"""Every entry's signature against its reference, on every workload."""

import inspect

import pytest
import torch

from workbench.core import WorkbenchError
from workbench.manifest import TensorArg, entries, example_inputs, validate
from workbench.simulator import ops

every_entry = pytest.mark.parametrize("op", entries(), ids=lambda op: op.name)
every_row = pytest.mark.parametrize(
    ("op", "workload"),
    [
        pytest.param(op, row, id=f"{op.name}-{index}")
        for op in entries()
        for index, row in enumerate(op.workloads)
    ],
)


def contents(tensor):
    return tensor.flatten().view(torch.uint8).clone()


@every_entry
def test_it_is_valid_and_has_real_and_small_workloads(op):
    assert validate(op) == []
    assert {row.is_small for row in op.workloads} == {True, False}


@every_row
def test_outputs_and_effects_are_the_signatures(op, workload):
    args = example_inputs(op, workload, meta=not workload.is_small)
    tensors = {name: each for name, each in args.items() if isinstance(each, torch.Tensor)}
    versions = {name: each._version for name, each in tensors.items()}
    before = {name: contents(each) for name, each in tensors.items() if workload.is_small}

    outputs = op.reference(**args)

    assert list(map(TensorArg.of, outputs)) == list(op.bind(workload.args).outputs.values())
    written = {name for name, each in tensors.items() if each._version != versions[name]}
    assert written == set(op.writes) & tensors.keys()
    if workload.is_small:
        changed = {name for name, old in before.items() if not old.equal(contents(tensors[name]))}
        assert changed == written
        assert not any(output.float().isnan().any() for output in outputs)


@every_row
def test_what_the_signature_rejects_the_reference_rejects(op, workload):
    args = example_inputs(op, workload, meta=True)
    spoiled = [args | {"no_such_argument": 1}]
    for name, value in args.items():
        spoiled.append({key: each for key, each in args.items() if key != name})
        if not isinstance(value, torch.Tensor):
            spoiled += [args | {name: bad} for bad in (-7, "text")]
        elif value.dim():
            shapes = value[None], value[..., 1:], value[1:]
            spoiled += [args | {name: bad} for bad in (*shapes, value.to(torch.int16))]
            spoiled += [args | {name: value - 10**6}] if value.dtype == torch.int32 else []
    rejected = 0
    for call in spoiled:
        try:
            op.bind(op.describe_args(call))
        except WorkbenchError:
            rejected += 1
            with pytest.raises(WorkbenchError, match=f"^{op.name}: "):
                op.reference(**call)
    assert rejected > 2


@every_row
def test_the_unchecked_path_gives_the_same_work(op, workload):
    assert op.work(workload.args, check=False) == op.work(workload.args)


def test_implemented_is_within_public_is_within_the_manifest():
    implemented = {op.name for op in entries() if op.status == "implemented"}
    public = {name for name in dir(ops) if callable(getattr(ops, name))}
    assert implemented <= public <= {op.name for op in entries()}
    assert len(implemented) >= 32
    assert not hasattr(ops, "no_such_op")


def test_a_public_op_is_an_ordinary_function():
    a, b = torch.randn(2, 3), torch.randn(4, 3)
    torch.testing.assert_close(ops.gemm(a, b, trans_b=True), a @ b.T)
    assert list(inspect.signature(ops.gemm).parameters) == ["a", "b", "bias", "trans_a", "trans_b"]
    with pytest.raises(WorkbenchError, match="both by position and by name"):
        ops.gemm(a, a=a)
