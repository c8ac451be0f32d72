"""Times Workbench builds on a target and runs them from their stored bytes."""

from workbench.simulator.array import gemm_cycles
from workbench.simulator.dram import dram_bandwidth

__all__ = ["dram_bandwidth", "gemm_cycles"]
