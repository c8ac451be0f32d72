"""Compiles Hugging Face models to an exact HBM map and a runnable program."""

from workbench.compiler.pipeline import compile_model, recompile
from workbench.compiler.planner import plan_arena
from workbench.compiler.source.presets import presets

__all__ = ["compile_model", "plan_arena", "presets", "recompile"]
