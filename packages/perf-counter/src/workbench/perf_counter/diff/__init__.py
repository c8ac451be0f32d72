"""What changed between two builds, why, and whether that passes a set of gates."""

from workbench.perf_counter.diff.compare import Diff, compare
from workbench.perf_counter.diff.gates import Gate
from workbench.perf_counter.diff.metrics import Change, Metric, Total
from workbench.perf_counter.diff.ops import OpChange
from workbench.perf_counter.diff.regions import RegionChange

__all__ = ["Change", "Diff", "Gate", "Metric", "OpChange", "RegionChange", "Total", "compare"]
