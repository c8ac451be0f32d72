"""The program: kernels that can be both counted and run."""

from typing import Any, Literal

from msgspec import Struct

from workbench.core.layout import Natural, Shape, WeightForm
from workbench.core.views import TensorView

Bound = Literal["compute", "memory"]
COUNTERS = ("flops", "hardware_flops", "in_const_bytes", "in_bytes", "out_bytes")


class Operand(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A view of a named tensor: a region, a buffer's value, or a kernel's temporary.

    With `dtype` it is a byte slice: the view is over the tensor's bytes, taken as that type.
    """

    tensor: str
    view: TensorView
    dtype: str | None = None


class Step(Struct, frozen=True, omit_defaults=True):
    """One op: a manifest entry such as `gemm`, or an ATen overload such as `aten.add.Tensor`.

    `inputs` and `attrs` go by the op's own argument names; item i of a list of tensors is
    `NAME.i`. In `attrs` a dtype is its name, and a float that JSON lacks is "inf", "-inf" or "nan".
    Each output fills a new tensor, except in a hand-written sequence. An op that writes to an
    input says so in its manifest entry.
    """

    op: str
    inputs: dict[str, Operand] = {}
    attrs: dict[str, Any] = {}
    outputs: tuple[Operand, ...] = ()
    module: str = ""


class MatMul(Struct, frozen=True, array_like=True, gc=False):
    """`count` products of an m × k input and a k × n weight, for the matrix unit."""

    count: Natural
    m: Natural
    n: Natural
    k: Natural


class Access(Struct, frozen=True, array_like=True, gc=False):
    """A kernel's traffic with one tensor. `region` is the tensor itself, or its arena."""

    tensor: str
    region: str
    read_bytes: Natural
    written_bytes: Natural


class CacheUse(Struct, frozen=True):
    """How a kernel's work follows the length of the KV cache.

    Its counters are for `tokens` cached tokens per sequence. Each one more or less changes the
    FLOPs by `flops_per_token`, and the KV bytes read in proportion, up to `limit` tokens.
    """

    tokens: Natural
    limit: Natural
    flops_per_token: Natural


class Kernel(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Steps that run as one launch, with exact counters and a modelled roofline time.

    `name` is the module path, made unique within the phase. `op` is that of the main step, and
    `dtype` the one whose peak rate applies. A tensor that the steps name and that is no region
    and in no buffer is a temporary: it never reaches memory.
    """

    name: str
    device: Natural
    op: str
    phase: str
    flops: Natural
    hardware_flops: Natural
    in_const_bytes: Natural
    in_bytes: Natural
    out_bytes: Natural
    intensity: float
    seconds: float
    bound: Bound
    dtype: str
    accesses: tuple[Access, ...] = ()
    matmuls: tuple[MatMul, ...] = ()
    cache: CacheUse | None = None
    steps: tuple[Step, ...] = ()
    temporaries: dict[str, str] = {}
    """The dtype of each temporary."""

    @property
    def bytes(self) -> int:
        return self.in_const_bytes + self.in_bytes + self.out_bytes


class Buffer(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A typed view of an arena, live from kernel `first` to `last` of its phase, both included.

    `arena` is the region's name, and `offset` counts from its start. `dtype` is what the bytes
    are viewed as: uint8 for a packed or scaled form. `name` is the first value that it holds;
    `overwritten_by` lists those that take its place, each with the same form, size and row length.
    """

    name: str
    phase: str
    arena: str
    offset: Natural
    size: Natural
    dtype: str
    format: str
    first: Natural
    last: Natural
    shape: Shape
    form: WeightForm
    overwritten_by: tuple[str, ...] = ()


class Phase(Struct, frozen=True, omit_defaults=True):
    """One runnable pass. `inputs` and `outputs` name buffers' values.

    `tokens` is what one pass takes per sequence. `scratch_bytes` is the height of its scratch
    plan, and `peak_bytes` the lower bound on that: the most bytes live at once.
    """

    name: str
    tokens: Natural
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    scratch_bytes: Natural
    peak_bytes: Natural
    unrunnable: str = ""
    """Why the phase can be counted but not run, where that is so."""
