"""Quantising and dequantising matrices. A value is recovered as q × scale."""

from __future__ import annotations

from collections.abc import Callable

from workbench.core.dtypes import DTYPES, DType
from workbench.manifest import Call, Constraint, Entry, Option, Tensor, TensorArg, Work
from workbench.manifest.examples import uniform
from workbench.manifest.lazy import torch
from workbench.manifest.signature import FLOAT
from workbench.manifest.workload import Workload, bf16, fp32, row, small

_BLOCK = 128
_INT8_MAX, _E4M3_MAX = 127, 448
_X, _W = Tensor("x", "M, K"), Tensor("w", "N, K", constant=True)
_ROUNDING = "rounded half to even; a group of zeros gets scale 1."
_ACTIVATIONS = {
    "Llama-3.1-70B input, prefill": (4096, 8192),
    "DeepSeek-V3 input, decode": (64, 7168),
}
_WEIGHTS = {"Qwen3-32B down_proj": (5120, 25600), "DeepSeek-V3 kv_a_proj": (576, 7168)}
_NOT_EMPTY = Constraint("the matrix is not empty", lambda c: c.tensors()[0][1].elements > 0)


def _spread(scale: torch.Tensor, block: tuple[int, int], like: torch.Tensor) -> torch.Tensor:
    """Each block's scale, at every element of the block."""
    spread = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return spread[: like.shape[0], : like.shape[1]]


def _scaled(
    x: torch.Tensor, block: tuple[int, int], largest: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` with each block brought within ±largest, and the blocks' scales."""
    (rows, columns), x = block, x.float()
    padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[1] % columns, 0, -x.shape[0] % rows))
    scale = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3)) / largest
    scale = scale.masked_fill(scale == 0, 1)
    return (x / _spread(scale, block, x)).clamp(-largest, largest), scale


def _to_int8(x: torch.Tensor, block: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    scaled, scale = _scaled(x, block, _INT8_MAX)
    return scaled.round().to(torch.int8), scale


def _to_int8_by_rows(x: torch.Tensor, rows: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    q, scale = _to_int8(x, (rows, x.shape[1]))
    return q, scale.flatten()


def _quantising(per_element: int) -> Callable[[Call], Work]:
    def cost(c: Call) -> Work:
        (_, matrix), (_, scales) = c.tensors()[0], c.outputs.values()
        return Work(per_element * matrix.elements + 2 * scales.elements)

    return cost


def _rows(name: str, shapes: dict[str, tuple[int, int]]) -> Callable[[], list[Workload]]:
    return lambda: [
        *(row(source, **{name: bf16(*shape)}) for source, shape in shapes.items()),
        small(**{name: bf16(130, 200)}),
    ]


INT8_QUANT_PER_TENSOR = Entry(
    name="int8_quant_per_tensor",
    summary=f"Symmetric INT8 with one scale, max|x| / 127, {_ROUNDING}",
    inputs=(_X,),
    outputs=(Tensor("q", "M, K", "int8"), Tensor("scale", "1", "float32")),
    constraints=(_NOT_EMPTY,),
    formula="5 per element, 2 per scale",
    cost=_quantising(5),
    compute=lambda x: _to_int8_by_rows(x, len(x)),
    rows=_rows("x", _ACTIVATIONS),
)

INT8_QUANT_PER_CHANNEL = Entry(
    name="int8_quant_per_channel",
    summary=f"Symmetric INT8 with a scale for each row, {_ROUNDING}",
    inputs=(_W,),
    outputs=(Tensor("q", "N, K", "int8"), Tensor("scale", "N", "float32")),
    constraints=(_NOT_EMPTY,),
    formula="5 per element, 2 per scale",
    cost=_quantising(5),
    compute=lambda w: _to_int8_by_rows(w),
    rows=_rows("w", _WEIGHTS),
)

INT8_QUANT_PER_BLOCK = Entry(
    name="int8_quant_per_block",
    summary=f"Symmetric INT8 with a scale for each 128 columns of a row, {_ROUNDING}",
    inputs=(_X,),
    outputs=(Tensor("q", "M, K", "int8"), Tensor("scale", "M, ceil(K / 128)", "float32")),
    constraints=(_NOT_EMPTY,),
    formula="5 per element, 2 per scale",
    cost=_quantising(5),
    compute=lambda x: _to_int8(x, (1, _BLOCK)),
    rows=_rows("x", _ACTIVATIONS),
)

SMOOTH_QUANT = Entry(
    name="smooth_quant",
    summary=f"Divides by smooth, then quantises each row to symmetric INT8, {_ROUNDING}",
    inputs=(_X, Tensor("smooth", "K", constant=True, example=uniform(0.5, 2))),
    outputs=(Tensor("q", "M, K", "int8"), Tensor("scale", "M", "float32")),
    constraints=(_NOT_EMPTY,),
    obligations=("smooth holds no zero",),
    formula="6 per element, 2 per scale",
    cost=_quantising(6),
    compute=lambda x, smooth: _to_int8_by_rows(x.float() / smooth.float()),
    rows=lambda: (
        *(row(source, x=bf16(m, k), smooth=fp32(k)) for source, (m, k) in _ACTIVATIONS.items()),
        small(x=bf16(3, 20), smooth=fp32(20)),
    ),
)


def _fp8_quant_per_block(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scaled, scale = _scaled(w, (_BLOCK, _BLOCK), _E4M3_MAX)
    return scaled.to(torch.float8_e4m3fn), scale


FP8_QUANT_PER_BLOCK = Entry(
    name="fp8_quant_per_block",
    summary=f"Saturating E4M3 with a scale, max|tile| / 448, for each 128 × 128 tile, {_ROUNDING}",
    inputs=(_W,),
    outputs=(
        Tensor("q", "N, K", "float8_e4m3fn"),
        Tensor("scale", "ceil(N / 128), ceil(K / 128)", "float32"),
    ),
    constraints=(_NOT_EMPTY,),
    formula="4 per element, 2 per scale",
    cost=_quantising(4),
    compute=_fp8_quant_per_block,
    rows=_rows("w", _WEIGHTS),
)


def _int4_quant_per_group(w: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    groups = w.float().reshape(-1, group_size)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step, centre = (high - low) / 16, (high + low) / 2
    step = step.masked_fill(step == 0, 1)
    codes = ((groups - centre) / step).round().clamp(-8, 7).to(torch.int8).reshape(w.shape)
    return (codes[:, 0::2] << 4) | (codes[:, 1::2] & 0xF), torch.cat((step, centre), 1)


INT4_QUANT_PER_GROUP = Entry(
    name="int4_quant_per_group",
    summary="Asymmetric INT4: a code is (w − centre) / step, rounded and held within −8…7. A "
    "group's step is (max − min) / 16, or 1 if they are equal, and its centre is their mean. "
    "params holds step, then centre. The earlier code of a pair takes the high nibble.",
    inputs=(_W,),
    options=(Option("group_size", int, _BLOCK),),
    outputs=(
        Tensor("packed_weight", "N, K // 2", "int8"),
        Tensor("params", "N * K // group_size, 2", "float32"),
    ),
    constraints=(
        _NOT_EMPTY,
        Constraint("group_size is positive", lambda c: c.group_size > 0),
        Constraint(
            "K is even and a multiple of group_size", lambda c: c.K % 2 == c.K % c.group_size == 0
        ),
    ),
    formula="7 per element, 6 per group",
    cost=lambda c: Work(7 * c.w.elements + 6 * (c.w.elements // c.group_size)),
    compute=_int4_quant_per_group,
    rows=lambda: (
        *(row(source, w=bf16(*shape)) for source, shape in _WEIGHTS.items()),
        small(w=bf16(3, 64), group_size=32),
    ),
)


def _dequantising(
    unit: str,
    scale_shape: str,
    sizes: Callable[[int, int], tuple[int, ...]],
    spread: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> Entry:
    def call(m: int, k: int) -> dict[str, object]:
        return {
            "q": TensorArg((m, k), "int8"),
            "scale": fp32(*sizes(m, k)),
            "out_dtype": "bfloat16",
        }

    def compute(q: torch.Tensor, scale: torch.Tensor, out_dtype: str) -> torch.Tensor:
        return (q.float() * spread(scale, q)).to(getattr(torch, out_dtype))

    return Entry(
        name=f"int8_dequant_per_{unit}",
        summary=f"q × scale: the inverse of int8_quant_per_{unit}.",
        inputs=(Tensor("q", "M, K", "int8"), Tensor("scale", scale_shape, "float32")),
        options=(Option("out_dtype", DType, choices=tuple(filter(FLOAT.__contains__, DTYPES))),),
        outputs=(Tensor("x", "M, K", "out_dtype"),),
        formula="1 per element",
        cost=lambda c: Work(c.q.elements),
        rate="out_dtype",
        compute=compute,
        rows=lambda: (
            *(row(source, **call(*shape)) for source, shape in _WEIGHTS.items()),
            small(**call(3, 200)),
        ),
    )


INT8_DEQUANT_PER_TENSOR = _dequantising("tensor", "1", lambda m, k: (1,), lambda scale, q: scale)
INT8_DEQUANT_PER_CHANNEL = _dequantising(
    "channel", "M", lambda m, k: (m,), lambda scale, q: scale[:, None]
)
INT8_DEQUANT_PER_BLOCK = _dequantising(
    "block",
    "M, ceil(K / 128)",
    lambda m, k: (m, -(-k // _BLOCK)),
    lambda scale, q: _spread(scale, (1, _BLOCK), q),
)
