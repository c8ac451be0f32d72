"""FLOP and byte counters, rooflines and diffs for torch code and Workbench builds."""

from workbench.perf_counter.counters import Counters, Counts, OpCount
from workbench.perf_counter.counting import count
from workbench.perf_counter.rules import register_rule, unregister_rule

__all__ = ["Counters", "Counts", "OpCount", "count", "register_rule", "unregister_rule"]
