"""Matches kernels by phase and name."""

from operator import attrgetter
from typing import Literal

from msgspec import Struct

from workbench.core.program import COUNTERS, Bound, Kernel
from workbench.core.result import CompileResult

_figures = attrgetter(*COUNTERS, "seconds", "op")


class OpChange(Struct, frozen=True, kw_only=True):
    """Roofline seconds, 0 where a build lacks the kernel, and the change in each counter."""

    name: str
    phase: str
    op: str
    change: Literal["added", "removed", "changed"]
    old: float
    new: float
    delta: float
    counter_deltas: dict[str, int]
    old_bound: Bound | None
    new_bound: Bound | None


def op_changes(old: CompileResult, new: CompileResult) -> list[OpChange]:
    """The changes, largest in time first."""
    before, after = ({(k.phase, k.name): k for k in each.kernels} for each in (old, new))
    changes = []
    for key, kernel in (before | after).items():
        was, now = before.get(key), after.get(key)
        if not (was and now) or _figures(was) != _figures(now):
            changes.append(_change(kernel, was, now))
    return sorted(changes, key=lambda change: -abs(change.delta))


def _change(kernel: Kernel, old: Kernel | None, new: Kernel | None) -> OpChange:
    old_seconds, new_seconds = old.seconds if old else 0.0, new.seconds if new else 0.0
    return OpChange(
        name=kernel.name,
        phase=kernel.phase,
        op=kernel.op,
        change="added" if old is None else "removed" if new is None else "changed",
        old=old_seconds,
        new=new_seconds,
        delta=new_seconds - old_seconds,
        counter_deltas={name: getattr(new, name, 0) - getattr(old, name, 0) for name in COUNTERS},
        old_bound=old.bound if old else None,
        new_bound=new.bound if new else None,
    )
