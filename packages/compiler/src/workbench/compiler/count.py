"""Counts each kernel: the manifest's work for its steps, priced in the forms that were chosen."""

from collections import Counter
from functools import cached_property, lru_cache
from math import lcm, prod
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from workbench.compiler.graph import POSITION, Tensor
from workbench.compiler.passes.fuse import Shape, shape_of
from workbench.compiler.passes.names import UniqueNames, short_op
from workbench.compiler.plan import Schedule
from workbench.core.dtypes import FLOAT_DTYPES, element_size_bytes
from workbench.core.layout import WeightForm, extent
from workbench.core.program import Access, Buffer, CacheUse, Kernel, MatMul, Step
from workbench.core.target import Target
from workbench.core.views import TensorView, distinct_elements
from workbench.manifest import TensorArg, Work, find_entry
from workbench.manifest.aten import aten_rule

_Touch = tuple[TensorView, str | None, int | None]
"""An operand's view and dtype, and how many of its elements are touched if not all."""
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
        matrix = self._matrix(main)
        tile = self._weight_tile if matrix else self._target.compute.tile
        flops = hardware_flops = 0
        matmuls: tuple[MatMul, ...] = ()
        for work in (each.work for each in priced):
            flops += work.flops
            hardware_flops += work.hardware_flops(tile) if work.matmuls else work.flops
            matmuls += work.matmuls
        dtype = self._rate_dtype(main, matrix)
        moved = constant + other + written
        seconds, bound = self._target.roofline(flops, moved, dtype)
        return Kernel(
            name=name,
            device=0,
            op=short_op(main.op),
            phase=self._schedule.name,
            flops=flops,
            hardware_flops=hardware_flops,
            in_const_bytes=constant,
            in_bytes=other,
            out_bytes=written,
            intensity=flops / moved if moved else 0.0,
            seconds=seconds,
            bound=bound,
            dtype=dtype,
            accesses=accesses,
            matmuls=matmuls,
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
        key = encode((step.op, described, step.attrs, [o.view.shape for o in step.outputs]))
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
            for key, o in step.inputs.items():
                if o.tensor not in made:
                    reads.setdefault(o.tensor, []).append(
                        (o.view, o.dtype, each.work.reads.get(key))
                    )
                if key in each.written:
                    writes.setdefault(o.tensor, []).append(
                        (o.view, o.dtype, each.work.writes.get(key))
                    )
            for key, o in zip(each.outputs, step.outputs, strict=False):
                made.add(o.tensor)
                if o.tensor in self._arenas:
                    writes.setdefault(o.tensor, []).append(
                        (o.view, o.dtype, each.work.writes.get(key))
                    )
                else:
                    temporaries[o.tensor] = self._tensors[o.tensor].dtype
        accesses = []
        for name in reads | writes:
            stored = self._tensors[name], self._schedule.forms[name]
            read = _touched_bytes(*stored, *reads[name]) if name in reads else 0
            written = _touched_bytes(*stored, *writes[name]) if name in writes else 0
            accesses.append(Access(name, self._arenas.get(name, name), read, written))
        return tuple(accesses), temporaries

    def _matrix(self, main: Step) -> str | None:
        """The weight that a kernel multiplies by."""
        for key in ("b", "weight", "a") if shape_of(main.op) is Shape.HEAVY else ():
            if (operand := main.inputs.get(key)) and self._tensors[operand.tensor].role == "weight":
                return operand.tensor
        return None

    @cached_property
    def _weight_tile(self) -> tuple[int, int, int]:
        """The matrix unit works through a weight's padding too."""
        m, n, k = self._target.compute.tile
        rows, columns = self._target.layout.weight_tile
        if self._target.layout.scale_axis == "output":
            rows, columns = columns, rows
        return m, lcm(n, rows), lcm(k, columns)

    def _rate_dtype(self, main: Step, matrix: str | None) -> str:
        """A quantised weight's own rate if the target has one, and otherwise the activations'."""
        if self._schedule.activation_dtype is None:
            operands = (*main.inputs.values(), *main.outputs)
            dtypes = (o.dtype or self._tensors[o.tensor].dtype for o in operands)
            return self._target.rate_dtype(
                next(filter(FLOAT_DTYPES.__contains__, dtypes), "float32")
            )
        wanted = [self._schedule.activation_dtype]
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
def _touched_bytes(tensor: Tensor, form: WeightForm, *touches: _Touch) -> int:
    """The distinct bytes touched: the same share of the stored form as of the elements."""
    parts, total = [(view, part) for view, _, part in touches], prod(tensor.shape)
    if any(dtype for _, dtype, _ in touches):
        parts = [_in_bytes(view, dtype or tensor.dtype, part) for view, dtype, part in touches]
        total *= element_size_bytes(tensor.dtype)
    touched = distinct_elements([view for view, part in parts if part is None])
    touched += sum(min(part, distinct_elements([view])) for view, part in parts if part is not None)
    size = extent(tensor.shape, form).size
    return size if touched >= total else -(-size * touched // total)


def _in_bytes(view: TensorView, dtype: str, part: int | None) -> tuple[TensorView, int | None]:
    """Slices of one buffer under several dtypes can only be compared byte by byte."""
    size = element_size_bytes(dtype)
    return TensorView.dense((view.elements * size,), view.offset * size), part and part * size


def _main_step(group: list[Step]) -> Step:
    """The step that a kernel is known by: the heavy one, else a manifest op, else the largest."""
    if len(group) == 1 or shape_of(group[0].op) is Shape.HEAVY:
        return group[0]
    known = (step for step in group if "." not in step.op)
    return next(known, max(group, key=lambda step: step.outputs[0].view.elements))
