"""Attention itself, as the references and rooflines of its variants share it."""

from __future__ import annotations

from collections.abc import Iterable

from workbench.core.program import MatMul
from workbench.manifest.lazy import torch
from workbench.manifest.signature import Option
from workbench.manifest.visibility import NO_LIMIT, Visible, attention_flops
from workbench.manifest.work import Work

IS_CAUSAL = Option("is_causal", bool, False)
SM_SCALE = Option("sm_scale", float, None)
FORMULA = (
    "for each query head, 2 × (key width + value width) + 5 per visible score, and the value "
    "width for each query that sees a key"
)


def right_limit(is_causal: bool, window: int = NO_LIMIT) -> int:
    return 0 if is_causal else window


def attention_work(
    requests: Iterable[Visible],
    heads: int,
    kv_heads: int,
    key_width: int,
    value_width: int,
    softcap: bool = False,
) -> Work:
    """The arithmetic alone. The query heads that share a KV head are stacked into one product."""
    scores = queries = 0
    matmuls = []
    for seen in requests:
        scores, queries = scores + heads * seen.scores, queries + heads * seen.queries
        rows, keys = heads // kv_heads * seen.queries, len(seen.keys)
        matmuls += [
            MatMul(kv_heads, rows, keys, key_width),
            MatMul(kv_heads, rows, value_width, keys),
        ]
    return Work(
        attention_flops(scores, queries, key_width, value_width, softcap),
        matmuls=tuple(matmuls),
        matmul_flops=2 * scores * (key_width + value_width),
    )


def window_mask(queries: int, keys: int, left: int, right: int, like: torch.Tensor) -> torch.Tensor:
    """[queries, keys]: true where a key is visible. The queries are the keys' last positions."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=like.device)
    if right != NO_LIMIT:
        mask = mask.tril(keys - queries + min(right, queries))
    return mask if left == NO_LIMIT else mask.triu(keys - queries - min(left, keys))


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor,
    sm_scale: float | None,
    softcap: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., tokens, heads, width] in; float32 `o` alike and `lse[..., heads, tokens]` out.

    A query that sees no key gets zeros, and an `lse` of −inf.
    """
    grouped = q.float().unflatten(-2, (k.shape[-2], q.shape[-2] // k.shape[-2]))
    scale = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
    scores = torch.einsum("...qhgd,...khd->...hgqk", grouped, k.float()) * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~mask, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = (scores - lse).exp().masked_fill(~mask, 0)
    o = torch.einsum("...hgqk,...khd->...qhgd", weights, v.float())
    return o.flatten(-3, -2), lse.squeeze(-1).flatten(-3, -2)
