"""Attention as compiled models use it: one step for a whole batch, at a run-time position."""

from __future__ import annotations

from workbench.core.dtypes import DType
from workbench.core.program import MatMul
from workbench.manifest import Call, Constraint, Entry, Option, Tensor, TensorArg, Work
from workbench.manifest.lazy import torch
from workbench.manifest.masks import (
    MASK_IS_VALID,
    MASK_OPTIONS,
    OPTIONAL_POSITION,
    SINKS,
    MaskRule,
    attention_weights,
)
from workbench.manifest.stores import (
    BLOCK_TABLE,
    ONE_PAGE_EACH,
    POSITION_IS_NATURAL,
    at,
    cached_until,
    capacity,
    rows_at,
    table_reads,
)
from workbench.manifest.visibility import attention_flops
from workbench.manifest.workload import bf16, fp32, row, small


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    position: torch.Tensor | None,
    block_table: torch.Tensor | None,
    k_new: torch.Tensor | None,
    v_new: torch.Tensor | None,
    sinks: torch.Tensor | None,
    bias: torch.Tensor | None,
    scale: float | None,
    softcap: float | None,
    is_causal: bool,
    window: int | None,
    chunk: int | None,
) -> torch.Tensor:
    batch, tokens, heads, width = q.shape
    rule = MaskRule(is_causal, window, chunk)
    first = k.shape[1] - tokens if position is None else int(position)
    stop = first if k_new is not None else cached_until(k, block_table, first, tokens)
    seen = range(max(rule.first_key(first), 0), max(stop, 0))
    keys, values = (store[rows_at(store, block_table, seen)].float() for store in (k, v))
    if k_new is not None and v_new is not None:
        keys, values = torch.cat((keys, k_new.float()), 1), torch.cat((values, v_new.float()), 1)
        seen = range(seen.start, first + tokens)
    grouped = q.float().transpose(1, 2).reshape(batch, k.shape[2], -1, width)
    scores = (grouped @ keys.permute(0, 2, 3, 1)).view(batch, heads, tokens, len(seen))
    scores *= width**-0.5 if scale is None else scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if bias is not None:
        scores += bias[..., seen.start : seen.stop]
    if tokens > 1:
        hidden = rule.hidden(range(first, first + tokens), seen).to(q.device)
        scores.masked_fill_(hidden, float("-inf"))
    weights = attention_weights(scores, sinks).reshape(*grouped.shape[:3], len(seen))
    output = (weights @ values.transpose(1, 2)).view(batch, heads, tokens, -1)
    return output.transpose(1, 2).to(q.dtype)


def _attention_work(c: Call) -> Work:
    rule = MaskRule(c.is_causal, c.window, c.chunk)
    first = c.position.values if c.position else c.PS - c.T
    queries = range(first, first + c.T)
    seen = range(max(rule.first_key(first), 0), queries.stop)
    cached = range(seen.start, first) if c.k_new else seen
    scores, asked = c.B * c.H * rule.scores(queries), c.B * c.H * c.T
    flops = attention_flops(scores, asked, c.D, c.DV, bool(c.softcap))
    rows, group = c.B * len(cached) * c.HK, c.T * c.H // c.HK
    return Work(
        flops + scores * bool(c.bias) + 3 * asked * bool(c.sinks),
        reads={"k": rows * c.D, "v": rows * c.DV, **table_reads(c, cached)},
        matmuls=(
            MatMul(c.B * c.HK, group, len(seen), c.D),
            MatMul(c.B * c.HK, group, c.DV, len(seen)),
        ),
        matmul_flops=2 * scores * (c.D + c.DV),
    )


def _keys_are_held(c: Call) -> bool:
    if not c.position:
        return not (c.block_table or c.k_new)
    first = c.position.values
    oldest = MaskRule(c.is_causal, c.window, c.chunk).first_key(first)
    if c.k_new:
        return bool(c.is_causal and first - oldest <= capacity(c))
    return bool(c.is_causal and first + c.T - (oldest if c.T == 1 else 0) <= capacity(c))


ATTENTION = Entry(
    name="attention",
    summary=(
        "Grouped-query attention. With `position`, k and v are KV stores and the queries start "
        "there; without, the queries are the last positions of the keys. With k_new and v_new, the "
        "stores hold only earlier tokens, so that a ring can be written afterwards."
    ),
    inputs=(
        Tensor("q", "B, T, H, D"),
        Tensor("k", "NP, PS, HK, D"),
        Tensor("v", "NP, PS, HK, DV"),
        OPTIONAL_POSITION,
        BLOCK_TABLE,
        Tensor("k_new", "B, T, HK, D", optional=True),
        Tensor("v_new", "B, T, HK, DV", optional=True),
        SINKS,
        Tensor("bias", "B, H, T, S", optional=True),
    ),
    options=(Option("scale", float, None), Option("softcap", float, None), *MASK_OPTIONS),
    outputs=(Tensor("o", "B, T, H, DV", "q"),),
    constraints=(
        Constraint("HK divides H", lambda c: c.HK and c.H % c.HK == 0),
        Constraint("k_new and v_new come together", lambda c: bool(c.k_new) == bool(c.v_new)),
        ONE_PAGE_EACH,
        POSITION_IS_NATURAL,
        MASK_IS_VALID,
        Constraint("stores are read causally and hold every key that is seen", _keys_are_held),
    ),
    obligations=("bias has a column for each key position",),
    formula=(
        "2D + 2DV + 5 per visible score, +3 with softcap, +1 with a bias; DV per query, +3 with "
        "sinks. Only rows that some query sees are read"
    ),
    cost=_attention_work,
    compute=_attention,
    rows=lambda: (
        row(
            "Llama-3.1-8B, decode",
            q=bf16(32, 1, 32, 128),
            k=bf16(32, 8192, 8, 128),
            v=bf16(32, 8192, 8, 128),
            position=at(8191),
            is_causal=True,
        ),
        row("ViT-B/16", q=bf16(8, 197, 12, 64), k=bf16(8, 197, 12, 64), v=bf16(8, 197, 12, 64)),
        small(
            q=fp32(2, 3, 4, 8),
            k=fp32(4, 2, 2, 8),
            v=fp32(4, 2, 2, 6),
            position=at(9),
            block_table=TensorArg((2, 2), "int32"),
            k_new=fp32(2, 3, 2, 8),
            v_new=fp32(2, 3, 2, 6),
            sinks=fp32(4),
            softcap=30.0,
            is_causal=True,
            window=4,
        ),
        small(
            q=bf16(1, 5, 2, 4),
            k=bf16(1, 12, 1, 4),
            v=bf16(1, 12, 1, 4),
            position=at(6),
            bias=fp32(1, 2, 5, 12),
            is_causal=True,
            chunk=4,
        ),
    ),
)


def _attention_mask(
    position: torch.Tensor | None,
    queries: int,
    keys: int,
    dtype: str,
    is_causal: bool,
    window: int | None,
    chunk: int | None,
) -> torch.Tensor:
    first = keys - queries if position is None else int(position)
    hidden = MaskRule(is_causal, window, chunk).hidden(range(first, first + queries), range(keys))
    # Finite in every float format, and still nothing after a softmax.
    return (hidden * torch.finfo(torch.float16).min / 2).to(getattr(torch, dtype))


ATTENTION_MASK = Entry(
    name="attention_mask",
    summary="0 where a query sees a key and very negative elsewhere, for attention done by hand.",
    inputs=(OPTIONAL_POSITION,),
    options=(
        Option("queries", int),
        Option("keys", int),
        Option("dtype", DType, "float32"),
        *MASK_OPTIONS,
    ),
    outputs=(Tensor("mask", "queries, keys", "dtype"),),
    constraints=(MASK_IS_VALID, POSITION_IS_NATURAL),
    formula="1 per element",
    cost=lambda c: Work(c.queries * c.keys),
    rate="dtype",
    compute=_attention_mask,
    rows=lambda: (
        row("BLOOM-7B1, prefill", position=at(0), queries=512, keys=2048, is_causal=True),
        small(position=at(2), queries=3, keys=7, is_causal=True, window=3),
    ),
)
