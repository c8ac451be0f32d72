import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.builds import toy_build
from workbench.core import WorkbenchError
from workbench.perf_counter.diff import Metric, compare

builds = st.builds(
    toy_build,
    layers=st.integers(1, 4),
    context=st.integers(1, 99),
    weights=st.sampled_from(["bf16", "fp8", "int4", "nvfp4"]),
    tile=st.sampled_from([(1, 1), (64, 64)]),
)


def test_each_cause_is_counted_by_hand():
    diff = compare(toy_build(), toy_build(context=128, weights="mxfp8", tile=(64, 64)))
    rows = {row.name: row for row in diff.regions}
    weight, cache = rows["layers.0.mlp.weight"], rows["layers.0.attn.cache"]
    # 96×128 goes from 2 bytes to 33/32 of one, and gains 32 rows of padding.
    assert (weight.change, weight.from_shape) == ("re-encoded", 0)
    assert (weight.from_format, weight.from_padding) == (12672 - 24576, 4224)
    assert (cache.change, cache.from_shape, cache.delta) == ("resized", 4096, 4096)
    assert diff.moved == ["arena.scratch"]
    assert set(diff.settings) == {"context", "weight_format"}


@given(builds, builds)
def test_totals_add_up(old, new):
    diff = compare(old, new)
    grown = sum(row.delta for row in diff.regions) + diff.totals["gaps"].delta
    assert grown == diff.totals["hbm"].delta == new.regions[-1].end - old.regions[-1].end
    assert all(r.from_shape + r.from_format + r.from_padding == r.delta for r in diff.regions)
    slower = sum(op.delta for op in diff.ops if op.phase == "decode")
    assert slower == pytest.approx(diff.totals["decode.seconds"].delta, abs=1e-18)


def test_rows_are_added_and_removed():
    small, large = toy_build(layers=1), toy_build(layers=2)
    assert {row.change for row in compare(small, large).regions} == {"added"}
    assert {op.change for op in compare(large, small).ops} == {"removed"}


def test_a_target_that_keeps_its_name_shows_its_changed_figures():
    diff = compare(toy_build(), toy_build(capacity=4096))
    assert diff.settings["target.memory.capacity"].new == 4096
    assert (diff.verdicts["fits"].old, diff.verdicts["fits"].new) == (True, False)


@pytest.mark.parametrize(
    ("gate", "passed"),
    [("kv=100%", True), ("kv=99.9%", False), ("KV = 12KiB", True), ("kv=12287", False),
     ("weight=0", True), ("decode.seconds=1ns", False), ("top1=0.2", True), ("top1=5%", False)],
)  # fmt: skip
def test_gates(gate, passed):
    old, new = ({"top1": Metric(value, "number", "measured", True)} for value in (0.9, 0.8))
    diff = compare(
        toy_build(), toy_build(context=128), old_metrics=old, new_metrics=new, gates=[gate]
    )
    assert diff.passed is passed


@pytest.mark.parametrize("gate", ["hmb=2%", "hbm", "hbm=-2%", "hbm=5ms", "hbm=nan%", "kl=1"])
def test_a_gate_that_cannot_be_checked_is_an_error(gate):
    with pytest.raises(WorkbenchError):
        compare(
            toy_build(),
            toy_build(),
            new_metrics={"kl": Metric(0, "number", "measured")},
            gates=[gate],
        )
