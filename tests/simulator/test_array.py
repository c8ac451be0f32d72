import csv

import pytest

from support.reference import reference
from workbench.core import WorkbenchError
from workbench.simulator import gemm_cycles


def test_equals_scale_sim():
    rows = list(csv.DictReader(reference("systolic/cycles.csv").read_text().splitlines()))
    assert rows
    for row in rows:
        sizes = (int(row[name]) for name in ("m", "n", "k", "rows", "cols"))
        # SCALE-Sim gives the index of the last cycle.
        assert gemm_cycles(*sizes, row["dataflow"]) == int(row["cycles"]) + 1, row


def test_one_cell_does_one_multiply_add_a_cycle():
    assert gemm_cycles(3, 5, 7, rows=1, cols=1, dataflow="os") == 105
    assert gemm_cycles(0, 5, 7) == 0


@pytest.mark.parametrize("change", [{"m": -1}, {"rows": 0}, {"k": 1.5}, {"dataflow": "xs"}])
def test_bad_input_is_named(change):
    with pytest.raises(WorkbenchError, match=next(iter(change))):
        gemm_cycles(**{"m": 1, "n": 1, "k": 1} | change)
