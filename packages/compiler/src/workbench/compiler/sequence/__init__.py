"""Hand-written sequences: a run of manifest ops over named buffers becomes a normal build."""

from workbench.compiler.assemble import assemble
from workbench.compiler.graph import Trace
from workbench.compiler.plan import Schedule
from workbench.compiler.sequence.builder import Builder
from workbench.compiler.sequence.file import read_sequence
from workbench.compiler.source import Model
from workbench.core.errors import WorkbenchError
from workbench.core.formats import plain_format
from workbench.core.layout import WeightForm
from workbench.core.result import CompileResult, Settings
from workbench.core.target import Target

PHASE = "sequence"


def compile_sequence(model: Model, target: Target, settings: Settings) -> CompileResult:
    """Each step is one kernel. With no output marked, the last step's are the outputs."""
    if settings != Settings(fuse=settings.fuse, reuse=settings.reuse):
        raise WorkbenchError(
            f"{model.name} is a hand-written sequence, which sets its own sizes and dtypes; "
            "leave out the options for models"
        )
    sequence = read_sequence(model)
    builder, steps = Builder(sequence.buffers), []
    for number, call in enumerate(sequence.steps, 1):
        try:
            steps.append(builder.step(call, call.name or f"step{number}"))
        except WorkbenchError as error:
            raise WorkbenchError(f"step {number} ({call.op[:60]}): {error}") from None
    outputs = builder.outputs or [operand.tensor for operand in steps[-1].outputs]
    for name in builder.outputs:
        try:
            builder.check_written(builder.tensors[name].whole(name))
        except WorkbenchError as error:
            raise WorkbenchError(f"after the last step, as an output, {error}") from None
    trace = Trace(tuple(steps), builder.tensors, tuple(dict.fromkeys(outputs)))
    forms = {
        name: WeightForm(plain_format(tensor.dtype), row_bytes=target.memory.row_bytes)
        for name, tensor in trace.tensors.items()
    }
    result = CompileResult(
        model=sequence.name or model.name,
        source=model.source,
        target=target,
        settings=settings,
        requested=settings,
        params=0,
        active_params=0,
        regions=(),
        constants=builder.constants,
    )
    groups = [[step] for step in steps]
    return assemble(result, [], [Schedule(PHASE, 0, builder.values, trace, groups, forms, None)])
