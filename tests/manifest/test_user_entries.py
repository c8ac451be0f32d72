"""Users' own entries. The file under test is the example in docs/manifest.md."""

import re

import pytest

from support.recounts import recount
from support.reference import ROOT
from workbench.core import WorkbenchError
from workbench.core.targets import load_target
from workbench.manifest import (
    Roofline,
    entry,
    load_entries,
    read_entries,
    register,
    unregister,
    workload_bounds,
)
from workbench.manifest.expression import Expression
from workbench.manifest.report import contract
from workbench.simulator import ops

EXAMPLE = re.search(r"```toml\n(.*?)```", (ROOT / "docs/manifest.md").read_text("utf-8"), re.S)[1]
ELEMENTS = 8 * 512 * 3072


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "ops.toml").write_bytes(text.encode(encoding))
        return tmp_path / "ops.toml"

    yield save
    unregister("bias_gelu")


def test_an_entry_is_priced_and_spec_only(saved):
    register(*load_entries(saved(EXAMPLE.replace("\n", "\r\n"), "utf-8-sig")))
    op = entry("bias_gelu")
    args, size_bytes = op.workloads[0].args, (2 * 3072, 2 * ELEMENTS, 2 * ELEMENTS)
    assert op.roofline(args) == Roofline(6 * ELEMENTS, *size_bytes, "bfloat16")
    assert op.work(args | {"bias": None, "approximate": "tanh"}).flops == 9 * ELEMENTS
    assert recount(op, args)[1:] == size_bytes
    assert (contract(op).status, contract(op).family) == ("spec-only", "user")
    assert not hasattr(ops, "bias_gelu")
    with pytest.raises(WorkbenchError, match="spec-only"):
        op.reference()

    target = load_target("h200")
    (row,) = workload_bounds(op, target)
    assert (row.bound, row.seconds) == ("memory", sum(size_bytes) / target.memory.bandwidth)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("prod(S)", "prod(Z)", "flops: unknown name 'Z'"),
        ("prod(S)", "__import__('os')", "flops: unknown function '__import__'"),
        ("prod(S)", "S.count", "flops: 'S.count' is not allowed"),
        ("prod(S)", "1 / 7", "workloads[0]: "),
        ("flops =", "flop =", "op: Object contains unknown field `flop`"),
        ('shape = "D"', 'shape = "D +"', "inputs.bias.shape: cannot read"),
        ('shape = "D"', 'shape = "*A, *B"', "inputs.bias.shape: only one item may be starred"),
        ('dtype = "float"', 'dtype = "flaot32"', "inputs.x.dtype: unknown dtype 'flaot32'"),
        ("constant = true", "constant = 1", "inputs.bias.constant: Expected `bool`"),
        (
            "constant = true",
            'reads = "2 * D"',
            "workloads[0]: the cost reads 6144 elements of bias",
        ),
        ("constant = true", "writes = 1", "workloads[0]: the cost writes bias"),
        ('default = "none"', 'default = "erf"', "options.approximate.default: unknown"),
        ("outputs.y", "outputs.x", "inputs.x: another argument or output has this name"),
        ("D % 8", "D % 7", "workloads[0]: it needs that D is a multiple of 8"),
    ],
)
def test_a_fault_names_the_entry_and_the_field(saved, old, new, fault):
    path = saved(EXAMPLE.replace(old, new))
    sound, faults = read_entries(path)
    assert not sound and str(faults[0]).startswith(f"bias_gelu: {fault}")
    with pytest.raises(WorkbenchError, match=re.escape(fault)):
        load_entries(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[op", "cannot read entries file"),
        ("", r"an \[op.NAME\] table"),
        ("format_version = 2", "upgrade Workbench"),
        (EXAMPLE.replace("bias_gelu", "gemm"), "a built-in op has this name"),
    ],
)
def test_a_bad_file_is_refused(saved, text, message):
    with pytest.raises(WorkbenchError, match=message):
        load_entries(saved(text))


@pytest.mark.parametrize(
    ("text", "value"),
    [("ceil(N / 3)", 10**17 + 1), ("0.1 * 30", 3), ("2 ** 3 if 1 < 2 <= 2 and not 0 else 5", 8)],
)
def test_arithmetic_is_exact(text, value):
    assert Expression(text).count({"N": 3 * 10**17 + 1}.get) == value


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9",
        "(2**200)**200",
        "'a' * 10**9",
        "1+" * 300 + "1",
        "-" * 99 + "1",
        "1 // 0",
        "1e999 + 1",
        "[1]",
    ],
    ids=lambda text: text[:20],
)
def test_expressions_have_limits(text):
    with pytest.raises(WorkbenchError):
        Expression(text).count({}.get)
