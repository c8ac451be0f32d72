"""Hand-written sequences: a run of manifest ops over named buffers becomes a normal build."""

import json
import struct
from math import prod
from typing import Any, Literal

import msgspec
from msgspec import Struct

from workbench.compiler.assemble import assemble
from workbench.compiler.graph import Role, Tensor, Trace
from workbench.compiler.plan import Schedule
from workbench.compiler.source import Model
from workbench.core.dtypes import dtype, element_size_bytes
from workbench.core.errors import WorkbenchError, unknown
from workbench.core.formats import plain_format
from workbench.core.layout import Natural, Positive, WeightForm
from workbench.core.program import Operand, Step
from workbench.core.result import CompileResult, Settings
from workbench.core.target import Target
from workbench.core.views import TensorView
from workbench.manifest import Entry, TensorArg, entry

PHASE = "sequence"
MAX_STEPS = 200_000
_STRUCT_CODES = {
    "float32": "f",
    "float16": "e",
    "int64": "q",
    "int32": "i",
    "int8": "b",
    "uint8": "B",
}


class _Declared(Struct, frozen=True, forbid_unknown_fields=True):
    """A buffer. One with `values` is a constant; an input that a step writes is an output too."""

    shape: tuple[Positive, ...]
    dtype: str
    role: Literal["input", "output", "scratch"] = "scratch"
    values: Any = None


class _Slice(Struct, frozen=True, forbid_unknown_fields=True):
    """Bytes of a buffer, seen in a shape and dtype. What is left out follows from the rest."""

    buffer: str
    offset: Natural = 0
    size: Positive | None = None
    shape: tuple[Positive, ...] | None = None
    dtype: str | None = None


class _Call(Struct, frozen=True, forbid_unknown_fields=True):
    op: str
    args: dict[str, Any] = {}
    outputs: tuple[str | _Slice, ...] = ()
    name: str = ""


class _Sequence(Struct, frozen=True, forbid_unknown_fields=True):
    steps: tuple[_Call, ...]
    buffers: dict[str, _Declared] = {}
    name: str = ""


def _read(model: Model) -> _Sequence:
    """As a list, buffers and steps come mixed, and a buffer's name is under `buffer`."""
    try:
        fields = json.loads(model.source.config)
        if isinstance(fields, list):
            items = msgspec.convert(fields, list[dict[str, Any]])
            buffers = {str(item.pop("buffer")): item for item in items if "buffer" in item}
            declared = set(map(id, buffers.values()))
            fields = {"buffers": buffers, "steps": [i for i in items if id(i) not in declared]}
        sequence = msgspec.convert(fields, _Sequence)
    except (msgspec.ValidationError, ValueError) as error:
        raise WorkbenchError(f"sequence {model.name}: {error} (see docs/sequences.md)") from None
    if not 1 <= len(sequence.steps) <= MAX_STEPS:
        raise WorkbenchError(f"sequence {model.name} must have from 1 to {MAX_STEPS:,} steps")
    return sequence


class _Builder:
    """Checks each step against the manifest and against the bytes written so far."""

    def __init__(self, buffers: dict[str, _Declared]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, Any] = {}
        self.constants: dict[str, bytes] = {}
        self.outputs = [name for name, buffer in buffers.items() if buffer.role == "output"]
        self._written: dict[str, list[tuple[int, int]]] = {}
        for name, buffer in buffers.items():
            try:
                self._declare(name, buffer)
            except WorkbenchError as error:
                raise WorkbenchError(f"buffer {name!r}: {error}") from None

    def _declare(self, name: str, buffer: _Declared) -> None:
        if not name or name.startswith("arena."):
            raise WorkbenchError("the name is empty or an arena's; choose another")
        role: Role = "input" if buffer.role == "input" else "value"
        stored = dtype(buffer.dtype).name
        size = prod(buffer.shape) * element_size_bytes(stored)
        if buffer.values is not None:
            role, self.values[name] = "constant", buffer.values
            self.constants[name] = _packed(buffer, stored)
        self.tensors[name] = Tensor(buffer.shape, stored, role)
        self._written[name] = [] if role == "value" else [(0, size)]

    def step(self, call: _Call, name: str) -> Step:
        op = entry(call.op)
        tensor_names = {spec.name for spec in op.inputs}
        inputs = {k: self._operand(v) for k, v in call.args.items() if k in tensor_names}
        attrs = {key: value for key, value in call.args.items() if key not in tensor_names}
        bound = op.bind(attrs | {key: self._described(o) for key, o in inputs.items()})
        unread = {key for key, count in op.cost(bound).reads.items() if count == 0}
        for key, operand in inputs.items():
            if key not in unread:
                self.check_written(operand)
        outputs = self._outputs(op, call, bound.outputs)
        for operand in (*outputs, *(inputs[key] for key in op.writes if key in inputs)):
            self._note_write(operand)
        return Step(op.name, inputs, {key: bound.args[key] for key in attrs}, outputs, name)

    def _outputs(self, op: Entry, call: _Call, due: dict[str, TensorArg]) -> tuple[Operand, ...]:
        if len(call.outputs) != len(due):
            names = ", ".join(due) or "none"
            raise WorkbenchError(f"it lists {len(call.outputs)} outputs; {op.name} has {names}")
        outputs = []
        for given, (key, result) in zip(call.outputs, due.items(), strict=True):
            if isinstance(given, str) and given not in self.tensors:
                self._declare(given, _Declared(result.shape, result.dtype))
            operand = self._operand(given)
            start, end = self._span(operand)
            size = result.elements * element_size_bytes(result.dtype)
            if end - start != size:
                raise WorkbenchError(
                    f"its output {key} is {size} bytes ({result.dtype} {list(result.shape)}), "
                    f"but it is given {end - start} bytes of buffer {operand.tensor!r}"
                )
            held = operand.dtype or self.tensors[operand.tensor].dtype
            if held not in (result.dtype, "uint8"):
                raise WorkbenchError(
                    f"its output {key} is {result.dtype}, but buffer {operand.tensor!r} is {held}"
                )
            outputs.append(
                self._operand(_Slice(operand.tensor, start, size, result.shape, result.dtype))
            )
        return tuple(outputs)

    def _operand(self, given: object) -> Operand:
        try:
            piece = given if isinstance(given, _Slice) else msgspec.convert(given, str | _Slice)
        except msgspec.ValidationError as error:
            raise WorkbenchError(f"a tensor must be a buffer's name or a slice: {error}") from None
        piece = _Slice(piece) if isinstance(piece, str) else piece
        name, offset = piece.buffer, piece.offset
        if name not in self.tensors:
            raise unknown(
                "buffer", name, self.tensors, "declare it, or write it in an earlier step"
            )
        tensor = self.tensors[name]
        seen = dtype(piece.dtype or tensor.dtype).name
        unit, total = (
            element_size_bytes(seen),
            prod(tensor.shape) * element_size_bytes(tensor.dtype),
        )
        size = piece.size or (
            prod(piece.shape) * unit if piece.shape is not None else total - offset
        )
        if size <= 0 or offset + size > total:
            raise WorkbenchError(
                f"a slice of {max(size, 0)} bytes at offset {offset} ends at byte "
                f"{offset + max(size, 0)}, but buffer {name!r} has {total} bytes"
            )
        if offset % unit:
            raise WorkbenchError(
                f"a {seen} view of buffer {name!r} at byte {offset} is misaligned: its offset "
                f"must be a multiple of {unit} bytes"
            )
        shape = piece.shape
        if shape is None:
            shape = tensor.shape if (size, seen) == (total, tensor.dtype) else (size // unit,)
        if prod(shape) * unit != size:
            raise WorkbenchError(
                f"{seen} {list(shape)} takes {prod(shape) * unit} bytes, but the slice of "
                f"buffer {name!r} has {size} bytes"
            )
        view = TensorView.dense(shape, offset // unit)
        return Operand(name, view, None if seen == tensor.dtype else seen)

    def _described(self, operand: Operand) -> TensorArg:
        tensor = self.tensors[operand.tensor]
        values = self.values.get(operand.tensor)
        if values is not None and operand != tensor.whole(operand.tensor):
            raise WorkbenchError(f"buffer {operand.tensor!r} has values, and is only taken whole")
        return TensorArg(operand.view.shape, operand.dtype or tensor.dtype, values)

    def _span(self, operand: Operand) -> tuple[int, int]:
        unit = element_size_bytes(operand.dtype or self.tensors[operand.tensor].dtype)
        return operand.view.offset * unit, (operand.view.offset + operand.view.elements) * unit

    def _note_write(self, operand: Operand) -> None:
        name = operand.tensor
        if self.tensors[name].role == "constant":
            raise WorkbenchError(f"buffer {name!r} has values, and cannot be written")
        if self.tensors[name].role == "input" and name not in self.outputs:
            self.outputs.append(name)
        self._written[name].append(self._span(operand))

    def check_written(self, operand: Operand) -> None:
        start, end = self._span(operand)
        reached = start
        for low, high in sorted(self._written[operand.tensor]):
            reached = max(reached, high) if low <= reached else reached
        if reached < end:
            raise WorkbenchError(
                f"buffer {operand.tensor!r} is read before it is written: {end - start} bytes are "
                f"needed from offset {start}, and {reached - start} bytes are there; write it in "
                'an earlier step, or give it role = "input"'
            )


def _packed(buffer: _Declared, stored: str) -> bytes:
    if stored not in _STRUCT_CODES:
        raise WorkbenchError(f"values can be given for {', '.join(_STRUCT_CODES)}, not {stored}")
    try:
        flat = TensorArg(buffer.shape, stored, buffer.values).flat_values()
        return struct.pack(f"<{prod(buffer.shape)}{_STRUCT_CODES[stored]}", *flat)
    except (struct.error, TypeError, OverflowError):
        raise WorkbenchError(
            f"its values are not {stored} numbers in the shape {list(buffer.shape)}"
        ) from None


def compile_sequence(model: Model, target: Target, settings: Settings) -> CompileResult:
    """Each step is one kernel. With no output marked, the last step's are the outputs."""
    if settings != Settings(fuse=settings.fuse, reuse=settings.reuse):
        raise WorkbenchError(
            f"{model.name} is a hand-written sequence, which sets its own sizes and dtypes; "
            "leave out the options for models"
        )
    sequence = _read(model)
    builder, steps = _Builder(sequence.buffers), []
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
