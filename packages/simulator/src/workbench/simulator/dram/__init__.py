"""DRAM timing: a pattern's requests are scheduled on a device's banks and buses."""

from workbench.simulator.dram.bandwidth import dram_bandwidth, memory_efficiency

__all__ = ["dram_bandwidth", "memory_efficiency"]
