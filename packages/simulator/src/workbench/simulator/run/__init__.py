"""Runs a build from its stored bytes. This package needs torch: the extra `run`."""

from workbench.simulator.run.machine import Machine
from workbench.simulator.run.text import Generation, generate

__all__ = ["Generation", "Machine", "generate"]
