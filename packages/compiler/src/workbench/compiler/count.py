"""Counts each kernel: the manifest's work for its steps, priced in the forms that were chosen."""

from collections import Counter
from functools import lru_cache
from math import lcm, prod
from typing import Any

from msgspec import Struct

from workbench.compiler.graph import POSITION
from workbench.compiler.passes.fuse import Shape, shape_of
from workbench.compiler.passes.names import UniqueNames, short_op
from workbench.compiler.plan import Schedule
from workbench.core.dtypes import FLOAT_DTYPES, element_size_bytes
from workbench.core.layout import extent
from workbench.core.program import Access, Buffer, CacheUse, Kernel, Operand, Step
from workbench.core.target import Target
from workbench.core.views import TensorView, distinct_elements
from workbench.manifest import TensorArg, Work, find_entry
from workbench.manifest.aten import aten_rule

_Touch = tuple[Operand, int | None]
"""An operand, and how many of its elements are touched if not all."""
_ATTENTION = ("attention", "latent_attention")


class _Priced(Struct, frozen=True):
    """A step's work. `outputs` and `written` name its results and the inputs that it writes."""

    work: Work
    outputs: tuple[str, ...]
    written: tuple[str, ...] = ()


class Counting:
    """Counts one phase. `unpriced` gathers the ops that have no rule."""

    def __init__(self, schedule: Schedule, buffers: list[Buffer], target: Target) -> None:
        self.unpriced: set[str] = set()
        self._schedule, self._target, self._values = schedule, target, schedule.values
        self._tensors = schedule.trace.tensors
        self._arenas = {n: b.arena for b in buffers for n in (b.name, *b.overwritten_by)}
        self._priced: dict[object, _Priced] = {}

    def kernels(self) -> list[Kernel]:
        mains = [_main_step(group) for group in self._schedule.groups]
        sharing, unique = Counter(step.module for step in mains), UniqueNames()
        names = (
            step.module
            if step.module and sharing[step.module] == 1
            else unique(f"{step.module}:{short_op(step.op)}")
            for step in mains
        )
        return list(map(self._kernel, names, mains, self._schedule.groups))

    def _kernel(self, name: str, main: Step, group: list[Step]) -> Kernel:
        priced = [self._price(step, self._values) for step in group]
        accesses, temporaries = self._traffic(group, priced)
        constant = other = 0
        for access in accesses:
            if self._tensors[access.tensor].role in ("weight", "constant"):
                constant += access.read_bytes
            else:
                other += access.read_bytes
        written = sum(access.written_bytes for access in accesses)
        flops, tile = sum(each.work.flops for each in priced), self._tile(main)
        dtype = self._rate_dtype(main)
        moved = constant + other + written
        seconds, bound = self._target.roofline(flops, moved, dtype)
        return Kernel(
            name=name,
            device=0,
            op=main.op if "." not in main.op else short_op(main.op),
            phase=self._schedule.name,
            flops=flops,
            hardware_flops=sum(each.work.hardware_flops(tile) for each in priced),
            in_const_bytes=constant,
            in_bytes=other,
            out_bytes=written,
            intensity=flops / moved if moved else 0.0,
            seconds=seconds,
            bound=bound,
            dtype=dtype,
            accesses=accesses,
            matmuls=tuple(matmul for each in priced for matmul in each.work.matmuls),
            cache=self._cache_use(main),
            steps=tuple(group),
            temporaries=temporaries,
        )

    def _price(self, step: Step, values: dict[str, Any]) -> _Priced:
        """Layers repeat, so each distinct call is priced once."""
        tensors = self._tensors
        described = [
            (key, o.view.shape, o.dtype or tensors[o.tensor].dtype, values.get(o.tensor))
            for key, o in step.inputs.items()
        ]
        key = repr((step.op, described, step.attrs, [o.view.shape for o in step.outputs]))
        if key not in self._priced:
            args = step.attrs | {name: TensorArg(*rest) for name, *rest in described}  # type: ignore[arg-type]
            self._priced[key] = self._ask_manifest(step, args)
        return self._priced[key]

    def _ask_manifest(self, step: Step, args: dict[str, Any]) -> _Priced:
        if entry := find_entry(step.op):
            outputs = tuple(spec.name for spec in entry.outputs)
            return _Priced(entry.work(args, check=False), outputs, entry.writes)
        numbered = tuple(map(str, range(len(step.outputs))))
        rule = aten_rule(step.op)
        if rule is None:
            self.unpriced.add(step.op)
            return _Priced(Work(0), numbered)
        results = [TensorArg(o.view.shape, self._tensors[o.tensor].dtype) for o in step.outputs]
        return _Priced(rule.work(args, results), numbered)

    def _traffic(
        self, group: list[Step], priced: list[_Priced]
    ) -> tuple[tuple[Access, ...], dict[str, str]]:
        reads: dict[str, list[_Touch]] = {}
        writes: dict[str, list[_Touch]] = {}
        made, temporaries = set(), {}
        for step, each in zip(group, priced, strict=True):
            for key, operand in step.inputs.items():
                if operand.tensor not in made:
                    touch = (operand, each.work.reads.get(key))
                    reads.setdefault(operand.tensor, []).append(touch)
                if key in each.written:
                    touch = (operand, each.work.writes.get(key))
                    writes.setdefault(operand.tensor, []).append(touch)
            for key, output in zip(each.outputs, step.outputs, strict=False):
                made.add(output.tensor)
                if output.tensor in self._arenas:
                    touch = (output, each.work.writes.get(key))
                    writes.setdefault(output.tensor, []).append(touch)
                else:
                    temporaries[output.tensor] = self._tensors[output.tensor].dtype
        accesses = tuple(
            Access(
                name,
                self._arenas.get(name, name),
                self._bytes(name, reads.get(name)),
                self._bytes(name, writes.get(name)),
            )
            for name in reads | writes
        )
        return accesses, temporaries

    def _bytes(self, name: str, touches: list[_Touch] | None) -> int:
        """The distinct bytes touched: the same share of the stored form as of the elements."""
        if not touches:
            return 0
        tensor = self._tensors[name]
        parts, total = [(operand.view, part) for operand, part in touches], prod(tensor.shape)
        if any(operand.dtype for operand, _ in touches):
            parts = [_in_bytes(touch, tensor.dtype) for touch in touches]
            total *= element_size_bytes(tensor.dtype)
        touched = _distinct(*(view for view, part in parts if part is None))
        touched += sum(min(part, _distinct(view)) for view, part in parts if part is not None)
        size = extent(tensor.shape, self._schedule.forms[name]).size
        return size if touched >= total else -(-size * touched // total)

    def _matrix(self, main: Step) -> str | None:
        """The weight that a kernel multiplies by."""
        named = (main.inputs[key].tensor for key in ("b", "weight", "a") if key in main.inputs)
        weights = (name for name in named if self._tensors[name].role == "weight")
        return next(weights, None) if shape_of(main.op) is Shape.HEAVY else None

    def _tile(self, main: Step) -> tuple[int, int, int]:
        """The matrix unit works through a weight's padding too."""
        m, n, k = self._target.compute.tile
        if self._matrix(main) is None:
            return m, n, k
        rows, columns = self._target.layout.weight_tile
        if self._target.layout.scale_axis == "output":
            rows, columns = columns, rows
        return m, lcm(n, rows), lcm(k, columns)

    def _rate_dtype(self, main: Step) -> str:
        """A quantised weight's own rate if the target has one, and otherwise the activations'."""
        if self._schedule.activation_dtype is None:
            operands = (*main.inputs.values(), *main.outputs)
            dtypes = (o.dtype or self._tensors[o.tensor].dtype for o in operands)
            return self._target.rate_dtype(
                next(filter(FLOAT_DTYPES.__contains__, dtypes), "float32")
            )
        wanted = [self._schedule.activation_dtype]
        matrix = self._matrix(main)
        if matrix and main.op not in _ATTENTION:
            stored = self._schedule.forms[matrix].format
            wanted = wanted if stored.is_plain else [stored.element, *wanted]
        return self._target.rate_dtype(*wanted)

    def _cache_use(self, main: Step) -> CacheUse | None:
        if main.op not in _ATTENTION or POSITION not in main.inputs:
            return None
        store = main.inputs.get("k") or main.inputs["latent_cache"]
        batch, tokens = main.inputs["q"].view.shape[:2]
        limit = store.view.shape[0] * store.view.shape[1] // batch
        if "indices" in main.inputs and tokens == 1:
            limit = min(limit, main.inputs["indices"].view.shape[-1])
        read = self._price(main, self._values).work.reads
        rows = read.get("k", read.get("latent_cache", 0)) // (batch * prod(store.view.shape[2:]))
        empty, one = (self._price(main, self._values | {POSITION: at}).work for at in (0, 1))
        return CacheUse(rows, limit, max(one.flops - empty.flops, 0))


@lru_cache(maxsize=4096)
def _distinct(*views: TensorView) -> int:
    return distinct_elements(list(views))


def _in_bytes(touch: _Touch, own_dtype: str) -> tuple[TensorView, int | None]:
    """Slices of one buffer under several dtypes can only be compared byte by byte."""
    operand, part = touch
    size = element_size_bytes(operand.dtype or own_dtype)
    view = TensorView.dense((operand.view.elements * size,), operand.view.offset * size)
    return view, None if part is None else part * size


def _main_step(group: list[Step]) -> Step:
    """The step that a kernel is known by: the heavy one, else a manifest op, else the largest."""
    if len(group) == 1 or shape_of(group[0].op) is Shape.HEAVY:
        return group[0]
    known = (step for step in group if "." not in step.op)
    return next(known, max(group, key=lambda step: step.outputs[0].view.elements))
