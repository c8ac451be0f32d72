"""Every roofline against the independent recount, and against a peer's figures."""

import json
import random
import subprocess
import sys

import pytest
from msgspec.structs import astuple, replace

from support.recounts import RECOUNTS, recount
from support.reference import reference
from workbench.manifest import Work, entries, entry, evaluate_rows
from workbench.manifest.rows import read_args
from workbench.manifest.workload import holding


def assert_recounted(op, args):
    flops, *size_bytes = recount(op, args)
    least = op.roofline(args)
    assert list(astuple(least)[1:4]) == size_bytes
    assert flops in (None, least.flops)


def assert_rows_recounted(op):
    for workload in op.workloads:
        if workload.is_small or op.name not in RECOUNTS:
            assert_recounted(op, workload.args)


@pytest.mark.parametrize("op", entries(), ids=lambda op: op.name)
def test_workloads_are_recounted(op):
    assert op.name in RECOUNTS or not any(spec.metadata for spec in op.inputs)
    assert_rows_recounted(op)


@pytest.mark.parametrize(
    "name", ["gqa_dense", "gqa_paged", "mla_paged_decode", "dsa_paged_decode", "paged_kv_gather"]
)
def test_shared_pages_and_any_window_are_recounted(name):
    op, draw = entry(name), random.Random(0)
    for workload in [row for row in op.workloads if row.is_small] * 60:
        args = dict(workload.args)
        if table := args.get("block_table"):
            args["block_table"] = holding(
                [[draw.randrange(3) for _ in row] for row in table.values]
            )
        for option in op.defaults.keys() & {"window_size_left", "window_size_right"}:
            args[option] = draw.randrange(-1, 11)
        if "is_causal" in op.defaults:
            args["is_causal"] = draw.random() < 0.5
        assert_recounted(op, args)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("gqa_paged", lambda work: replace(work, reads={**work.reads, "block_table": 1})),
        ("gqa_dense", lambda work: replace(work, reads={})),
        ("mla_varlen_prefill", lambda work: replace(work, flops=work.flops + 1)),
        ("paged_kv_write", lambda work: replace(work, writes={})),
        ("rms_norm", lambda work: Work(work.flops, reads={"weight": 0})),
    ],
)
def test_the_recount_catches_a_wrong_formula(name, spoil):
    right = entry(name)
    with pytest.raises(AssertionError):
        assert_rows_recounted(replace(right, cost=lambda call: spoil(right.cost(call))))


def test_the_peers_rows_give_the_peers_figures():
    path = reference("op_rooflines.jsonl")
    theirs = [json.loads(line) for line in path.read_text().splitlines()]
    assert len({row["op"] for row in theirs}) == 32
    for row, ours in zip(theirs, evaluate_rows(path), strict=True):
        assert ours.roofline.flops == row["flops"], ours
        if ours.roofline.bytes != row["bytes"]:
            # Under a window the peer counts keys that no query sees.
            assert row["op"] == "gqa_dense" and row["args"]["window_size_left"] >= 0
            assert ours.roofline.bytes < row["bytes"]
            assert_recounted(entry("gqa_dense"), read_args(row["args"]))


def test_evaluating_every_workload_imports_neither_torch_nor_numpy():
    code = (
        "import sys, workbench.manifest.aten\n"
        "from workbench.manifest import entries\n"
        "assert [op.roofline(row.args) for op in entries() for row in op.workloads]\n"
        "print({'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
