"""Passes over a trace, one to a file. Those that need no target run once, before it is cached."""

from collections.abc import Callable

from workbench.compiler.graph import Trace
from workbench.compiler.passes.copies import drop_copies
from workbench.compiler.passes.dead_code import drop_dead_code
from workbench.compiler.passes.dense_experts import recognise_dense_experts
from workbench.compiler.passes.hand_attention import recognise_hand_attention
from workbench.compiler.passes.names import name_values
from workbench.compiler.passes.patterns import recognise_ops


def simplify(trace: Trace, fold_constants: Callable[[Trace], Trace]) -> Trace:
    """From a raw recording to the graph that is cached. Folding needs torch, so it is passed in."""
    stages = (
        drop_dead_code,
        drop_copies,
        recognise_ops,
        recognise_hand_attention,
        recognise_dense_experts,
        drop_dead_code,
        fold_constants,
        drop_dead_code,
        name_values,
    )
    for stage in stages:
        trace = stage(trace)
    return trace
