"""The last stages, which models and hand-written sequences share: plan, count and verify."""

from msgspec.structs import replace

from workbench.compiler.count import Counting
from workbench.compiler.graph import Role
from workbench.compiler.plan import Schedule, Stored, plan_buffers, plan_regions
from workbench.compiler.planner.verify import verify_result
from workbench.compiler.settings import OverLimit
from workbench.core.result import CompileResult, Kind
from workbench.core.units import show_bytes

MAX_TOTAL_BYTES = 1 << 60
_KINDS: dict[Role, Kind] = {"constant": "weight", "kv": "kv", "state": "state"}


def assemble(
    result: CompileResult, weights: list[Stored], schedules: list[Schedule], only: str | None = None
) -> CompileResult:
    """Fill in a result's regions, and the buffers and kernels of every phase, or of `only` one."""
    alignment = result.target.memory.alignment
    shared = {
        name: Stored(name, kind, tensor.shape, schedule.forms[name])
        for role, kind in _KINDS.items()
        for schedule in schedules
        for name, tensor in schedule.trace.with_role(role).items()
    }
    phases, buffers, kernels, unpriced = [], [], [], set()
    for schedule in schedules:
        phase, its_buffers = plan_buffers(schedule, alignment, result.settings.reuse)
        buffers += its_buffers
        if only in (None, phase.name):
            counting = Counting(schedule, its_buffers, result.target)
            phases.append(phase)
            kernels += counting.kernels()
            unpriced |= counting.unpriced
    missing = f"no cost rule for {', '.join(sorted(unpriced))}: bytes are counted, FLOPs are not"
    result = replace(
        result,
        regions=plan_regions([*weights, *shared.values()], buffers, alignment),
        phases=tuple(phases),
        buffers=tuple(buffer for buffer in buffers if only in (None, buffer.phase)),
        kernels=tuple(kernels),
        unpriced=tuple(sorted(unpriced)),
        warnings=(*result.warnings, missing) if unpriced else result.warnings,
    )
    if result.total_bytes > MAX_TOTAL_BYTES:
        raise OverLimit(
            f"{result.model} would take {show_bytes(result.total_bytes)}, over the limit of "
            f"{show_bytes(MAX_TOTAL_BYTES)}; ask for a smaller batch or context"
        )
    verify_result(result)
    return result
