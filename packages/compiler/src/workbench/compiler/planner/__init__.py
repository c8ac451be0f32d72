"""The memory planner: offsets for buffers, so that those live together share no byte."""

from workbench.compiler.planner.plan import DEFAULT_EFFORT, peak_bytes, plan_arena

__all__ = ["DEFAULT_EFFORT", "peak_bytes", "plan_arena"]
