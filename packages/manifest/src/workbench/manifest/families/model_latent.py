"""Attention over cached latents, as compiled models use it."""

from __future__ import annotations

from workbench.core.program import MatMul
from workbench.manifest import Call, Constraint, Entry, Option, Tensor, TensorArg, Work
from workbench.manifest.lazy import torch
from workbench.manifest.masks import (
    SINKS,
    MaskRule,
    attention_weights,
)
from workbench.manifest.signature import INDEX
from workbench.manifest.stores import (
    BLOCK_TABLE,
    ONE_PAGE_EACH,
    POSITION,
    POSITION_IS_NATURAL,
    at,
    cached_until,
    capacity,
    rows_at,
    table_reads,
)
from workbench.manifest.visibility import attention_flops
from workbench.manifest.workload import bf16, fp32, row, small


def _latent_attention(
    q: torch.Tensor,
    latent_cache: torch.Tensor,
    rope_cache: torch.Tensor,
    weight: torch.Tensor,
    position: torch.Tensor,
    block_table: torch.Tensor | None,
    indices: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float,
) -> torch.Tensor:
    batch, tokens, heads, width = q.shape
    first, plain = int(position), width - rope_cache.shape[-1]
    seen = range(cached_until(latent_cache, block_table, first, tokens))
    latent, rope = (
        store[rows_at(store, block_table, seen)].squeeze(2).float()
        for store in (latent_cache, rope_cache)
    )
    expansion = weight.float().unflatten(0, (heads, -1))
    absorbed = torch.einsum("bthd,hdr->bthr", q[..., :plain].float(), expansion[:, :plain])
    scores = torch.einsum("bthr,bsr->bhts", absorbed, latent)
    scores += torch.einsum("bthd,bsd->bhts", q[..., plain:].float(), rope)
    hidden = MaskRule(True).hidden(range(first, first + tokens), seen).to(q.device)
    if indices is not None:
        listed = torch.where((indices >= 0) & (indices < len(seen)), indices, len(seen)).long()
        unlisted = q.new_ones((batch, tokens, len(seen) + 1), dtype=torch.bool)
        hidden = (hidden | unlisted.scatter(2, listed, False)[..., :-1])[:, None]
    weights = attention_weights((scores * scale).masked_fill(hidden, float("-inf")), sinks)
    mixed = torch.einsum("bhts,bsr->bthr", weights, latent)
    return torch.einsum("bthr,hvr->bthv", mixed, expansion[:, plain:]).to(q.dtype)


def _latent_work(c: Call) -> Work:
    first, value_width = c.position.values, c.N // c.H - (c.D - c.PE)
    most = c.K if c.indices else None
    seen = range(min(first + c.T, c.T * most) if most else first + c.T)
    scores = c.B * c.H * MaskRule(True, most).scores(range(first, first + c.T))
    asked, rows = c.B * c.H * c.T, c.B * len(seen)

    def form(projections: tuple[MatMul, ...], count: int, m: int, key: int, value: int) -> Work:
        projecting = sum(2 * each.count * each.m * each.n * each.k for each in projections)
        return Work(
            attention_flops(scores, asked, key, value) + projecting + 3 * asked * bool(c.sinks),
            {"latent_cache": rows * c.R, "rope_cache": rows * c.PE, **table_reads(c, seen)},
            matmuls=(
                *projections,
                MatMul(count, m, len(seen), key),
                MatMul(count, m, value, len(seen)),
            ),
            matmul_flops=2 * scores * (key + value) + projecting,
        )

    into_latents = MatMul(c.H, c.B * c.T, c.R, c.D - c.PE)
    out_of_latents = MatMul(c.H, c.B * c.T, value_width, c.R)
    absorbed = form((into_latents, out_of_latents), c.B, c.T * c.H, c.R + c.PE, c.R)
    expanded = form((MatMul(1, rows, c.N, c.R),), c.B * c.H, c.T, c.D, value_width)
    return absorbed if c.T == 1 or absorbed.flops <= expanded.flops else expanded


LATENT_ATTENTION = Entry(
    name="latent_attention",
    summary=(
        "Causal attention over cached latents. `weight` expands a latent to each head's plain key "
        "and value; a key ends with the shared rope key. With `indices`, a query sees only the "
        "positions listed, and -1 pads."
    ),
    inputs=(
        Tensor("q", "B, T, H, D"),
        Tensor("latent_cache", "NP, PS, 1, R"),
        Tensor("rope_cache", "NP, PS, 1, PE"),
        Tensor("weight", "N, R", constant=True),
        POSITION,
        BLOCK_TABLE,
        Tensor(
            "indices",
            "B, T, K",
            INDEX,
            optional=True,
            example=lambda shape, _: torch.arange(shape[-1]).expand(shape),
        ),
        SINKS,
    ),
    options=(Option("scale", float),),
    outputs=(Tensor("o", "B, T, H, N // H - D + PE", "q"),),
    constraints=(
        Constraint(
            "weight has rows for each head's plain key and its value",
            lambda c: c.H and c.N % c.H == 0 and c.N // c.H > c.D - c.PE >= 0,
        ),
        ONE_PAGE_EACH,
        POSITION_IS_NATURAL,
        Constraint("the stores hold every key", lambda c: c.position.values + c.T <= capacity(c)),
    ),
    obligations=("a query lists as many distinct positions as it can see, up to K",),
    formula=(
        "attention with the weight absorbed into queries and outputs; for several tokens, that or "
        "expanding the keys seen, whichever is less"
    ),
    cost=_latent_work,
    compute=_latent_attention,
    rows=lambda: (
        row(
            "DeepSeek-V3, decode",
            q=bf16(16, 1, 128, 192),
            latent_cache=bf16(16, 4096, 1, 512),
            rope_cache=bf16(16, 4096, 1, 64),
            weight=bf16(128 * 256, 512),
            position=at(4095),
            scale=0.135,
        ),
        small(
            q=fp32(2, 3, 2, 6),
            latent_cache=fp32(2, 9, 1, 8),
            rope_cache=fp32(2, 9, 1, 2),
            weight=fp32(14, 8),
            position=at(4),
            indices=TensorArg((2, 3, 2), "int32"),
            scale=0.4,
        ),
    ),
)
