"""Ops that have no rule, and the ways that users give them one."""

import pytest
import torch

from workbench.core import WorkbenchError
from workbench.manifest import Work, load_entries, register, unregister
from workbench.perf_counter import Counters, count, register_rule, unregister_rule


@torch.library.custom_op("workbench_tests::pick_rows", mutates_args=())
def pick_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return table[rows] * 2


ARGS = torch.ones(10, 4), torch.tensor([1, 1, 3])
ENTRY = """
[op.pick_rows]
flops = "N * D"
inputs.table = { shape = "R, D", constant = true, reads = "distinct(rows) * D" }
inputs.rows = { shape = "N", dtype = "int", metadata = true }
outputs.picked = { shape = "N, D", dtype = "table" }
"""


@pytest.fixture(autouse=True)
def forget_what_was_registered():
    yield
    unregister("pick_rows")
    for op in (pick_rows, "aten.neg", "aten.linear"):
        unregister_rule(op)


def test_an_op_with_no_rule_is_listed_by_name():
    with pytest.warns(UserWarning, match="no rule prices workbench_tests.pick_rows.default"):
        counts = count(lambda: pick_rows(*ARGS) + pick_rows(*ARGS))
    assert counts.unpriced == {"workbench_tests.pick_rows.default": 2}
    assert counts.total.flops == 12


def test_sparse_layouts_are_listed():
    matrix = torch.eye(3).to_sparse()
    with pytest.warns(UserWarning, match="sparse or nested"):
        assert count(torch.mm, matrix, torch.ones(3, 2)).ops == ()


@pytest.mark.parametrize(
    "op", [pick_rows, "workbench_tests::pick_rows", torch.ops.workbench_tests.pick_rows]
)
def test_a_registered_rule_prices_it(op):
    register_rule(op, lambda args, outputs: Work(outputs[0].elements, reads={"table": 8}))
    assert count(pick_rows, *ARGS).total == Counters(12, 12, 0, 32 + 24, 48)


def test_a_rule_overrides_a_built_in_one_and_may_give_only_flops():
    register_rule("aten.neg", lambda args, outputs: 7 * args["self"].elements)
    assert count(torch.neg, torch.ones(2)).total == Counters(14, 14, 0, 8, 8)


def test_a_rule_that_answers_badly_is_named():
    register_rule("aten.neg", lambda args, outputs: 1.5)
    with pytest.raises(WorkbenchError, match=r"rule for aten\.neg\.default gave 1\.5"):
        count(torch.neg, torch.ones(2))


def test_a_users_entry_prices_the_custom_op_of_its_name(tmp_path):
    (tmp_path / "ops.toml").write_text(ENTRY)
    register(*load_entries(tmp_path / "ops.toml"))
    assert count(pick_rows, *ARGS).total == Counters(12, 12, 2 * 16, 24, 48)
