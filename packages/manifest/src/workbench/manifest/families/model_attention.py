"""Attention as compiled models use it: one step for a whole batch, at a run-time position."""

from __future__ import annotations

from msgspec import Struct

from workbench.core.dtypes import DType
from workbench.core.program import MatMul
from workbench.manifest import Call, Constraint, Entry, Option, Tensor, TensorArg, Work
from workbench.manifest.lazy import torch
from workbench.manifest.signature import INDEX
from workbench.manifest.stores import (
    BLOCK_TABLE,
    LENGTH,
    LENGTH_FITS,
    ONE_PAGE_EACH,
    POSITION,
    POSITION_IS_NATURAL,
    at,
    cached_until,
    capacity,
    rows_at,
    table_reads,
)
from workbench.manifest.visibility import NO_LIMIT, attention_flops, visible
from workbench.manifest.workload import bf16, fp32, row, small

_MASK_OPTIONS = (
    Option("is_causal", bool, False),
    Option("window", int, None),
    Option("chunk", int, None),
)
_MASK_IS_VALID = Constraint(
    "window and chunk are positive, only one is given, and chunks are causal",
    lambda c: (
        all(size is None or size > 0 for size in (c.window, c.chunk))
        and (c.chunk is None or (c.is_causal and c.window is None))
    ),
)
_SINKS = Tensor("sinks", "H", optional=True, constant=True)
_OPTIONAL_POSITION = Tensor("position", "", INDEX, optional=True, metadata=True)


class _Rule(Struct, frozen=True):
    """A query sees keys fewer than `window` positions away, or those in its own `chunk`."""

    is_causal: bool
    window: int | None = None
    chunk: int | None = None

    def first_key(self, query: int) -> int:
        if self.chunk:
            return query - query % self.chunk
        return max(query - self.window + 1, 0) if self.window else 0

    def scores(self, queries: range) -> int:
        """How many keys these queries see between them, the last query being at the last key."""
        if chunk := self.chunk:

            def before(stop: int) -> int:
                whole, rest = divmod(stop, chunk)
                return (whole * chunk * (chunk + 1) + rest * (rest + 1)) // 2

            return before(queries.stop) - before(queries.start)
        reach = self.window - 1 if self.window else NO_LIMIT
        return visible(len(queries), queries.stop, reach, 0 if self.is_causal else reach).scores

    def hidden(self, queries: range, keys: range) -> torch.Tensor:
        query = torch.arange(queries.start, queries.stop)[:, None]
        key = torch.arange(keys.start, keys.stop)
        hidden = (key > query) & self.is_causal
        if self.window:
            hidden |= (query - key).abs() >= self.window
        if self.chunk:
            hidden |= query // self.chunk != key // self.chunk
        return hidden


def _weights(scores: torch.Tensor, sinks: torch.Tensor | None = None) -> torch.Tensor:
    """Softmax over `[B, H, T, S]`. A sink takes a share and gives nothing; so does no key."""
    if sinks is None:
        return scores.softmax(-1).nan_to_num_()
    sink = sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat((scores, sink), -1).softmax(-1)[..., :-1]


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
    rule = _Rule(is_causal, window, chunk)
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
    weights = _weights(scores, sinks).reshape(*grouped.shape[:3], len(seen))
    output = (weights @ values.transpose(1, 2)).view(batch, heads, tokens, -1)
    return output.transpose(1, 2).to(q.dtype)


def _attention_work(c: Call) -> Work:
    rule = _Rule(c.is_causal, c.window, c.chunk)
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
    oldest = _Rule(c.is_causal, c.window, c.chunk).first_key(first)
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
        _OPTIONAL_POSITION,
        BLOCK_TABLE,
        Tensor("k_new", "B, T, HK, D", optional=True),
        Tensor("v_new", "B, T, HK, DV", optional=True),
        _SINKS,
        Tensor("bias", "B, H, T, S", optional=True),
    ),
    options=(Option("scale", float, None), Option("softcap", float, None), *_MASK_OPTIONS),
    outputs=(Tensor("o", "B, T, H, DV", "q"),),
    constraints=(
        Constraint("HK divides H", lambda c: c.HK and c.H % c.HK == 0),
        Constraint("k_new and v_new come together", lambda c: bool(c.k_new) == bool(c.v_new)),
        ONE_PAGE_EACH,
        POSITION_IS_NATURAL,
        _MASK_IS_VALID,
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
    hidden = _Rule(True).hidden(range(first, first + tokens), seen).to(q.device)
    if indices is not None:
        listed = torch.where((indices >= 0) & (indices < len(seen)), indices, len(seen)).long()
        unlisted = q.new_ones((batch, tokens, len(seen) + 1), dtype=torch.bool)
        hidden = (hidden | unlisted.scatter(2, listed, False)[..., :-1])[:, None]
    weights = _weights((scores * scale).masked_fill(hidden, float("-inf")), sinks)
    mixed = torch.einsum("bhts,bsr->bthr", weights, latent)
    return torch.einsum("bthr,hvr->bthv", mixed, expansion[:, plain:]).to(q.dtype)


def _latent_work(c: Call) -> Work:
    first, value_width = c.position.values, c.N // c.H - (c.D - c.PE)
    most = c.K if c.indices else None
    seen = range(min(first + c.T, c.T * most) if most else first + c.T)
    scores = c.B * c.H * _Rule(True, most).scores(range(first, first + c.T))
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
        _SINKS,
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
    hidden = _Rule(is_causal, window, chunk).hidden(range(first, first + queries), range(keys))
    # Finite in every float format, and still nothing after a softmax.
    return (hidden * torch.finfo(torch.float16).min / 2).to(getattr(torch, dtype))


ATTENTION_MASK = Entry(
    name="attention_mask",
    summary="0 where a query sees a key and very negative elsewhere, for attention done by hand.",
    inputs=(_OPTIONAL_POSITION,),
    options=(
        Option("queries", int),
        Option("keys", int),
        Option("dtype", DType, "float32"),
        *_MASK_OPTIONS,
    ),
    outputs=(Tensor("mask", "queries, keys", "dtype"),),
    constraints=(_MASK_IS_VALID, POSITION_IS_NATURAL),
    formula="1 per element",
    cost=lambda c: Work(c.queries * c.keys),
    rate="dtype",
    compute=_attention_mask,
    rows=lambda: (
        row("BLOOM-7B1, prefill", position=at(0), queries=512, keys=2048, is_causal=True),
        small(position=at(2), queries=3, keys=7, is_causal=True, window=3),
    ),
)


def _stored(first: int, length: int, rows: int) -> range:
    """The positions that are kept: in a ring, later tokens of a pass replace earlier ones."""
    return range(max(first, first + length - rows), first + length)


def _kv_write(
    k: torch.Tensor,
    k_cache: torch.Tensor,
    v: torch.Tensor | None,
    v_cache: torch.Tensor | None,
    position: torch.Tensor,
    length: torch.Tensor,
    block_table: torch.Tensor | None,
) -> None:
    first, pages = int(position), 1 if block_table is None else block_table.shape[1]
    kept = _stored(first, int(length), k_cache.shape[1] * pages)
    for fresh, store in ((k, k_cache), (v, v_cache)):
        if fresh is not None and store is not None:
            tokens = fresh[:, kept.start - first : kept.stop - first]
            store[rows_at(store, block_table, kept)] = tokens.to(store.dtype)


def _kv_write_work(c: Call) -> Work:
    kept = _stored(c.position.values, c.length.values, capacity(c))
    moved = {name: c.args[name].elements // c.T * len(kept) for name in "kv" if c.args[name]}
    writes = {f"{name}_cache": elements for name, elements in moved.items()}
    return Work(0, moved | dict.fromkeys(writes, 0) | table_reads(c, kept), writes)


KV_WRITE = Entry(
    name="kv_write",
    summary="Stores the first `length` tokens of k, and of v if given, from `position` on.",
    inputs=(
        Tensor("k", "B, T, H, D"),
        Tensor("k_cache", "NP, PS, H, D", written=True),
        Tensor("v", "B, T, HV, DV", optional=True),
        Tensor("v_cache", "NP, PS, HV, DV", optional=True, written=True),
        POSITION,
        LENGTH,
        BLOCK_TABLE,
    ),
    constraints=(
        Constraint("v and v_cache come together", lambda c: bool(c.v) == bool(c.v_cache)),
        ONE_PAGE_EACH,
        POSITION_IS_NATURAL,
        LENGTH_FITS,
    ),
    obligations=("no page is in the block table twice",),
    formula="none; only tokens that stay stored are read and written",
    cost=_kv_write_work,
    compute=_kv_write,
    rows=lambda: (
        row(
            "Llama-3.1-8B, prefill",
            k=bf16(1, 512, 8, 128),
            k_cache=bf16(1, 8192, 8, 128),
            v=bf16(1, 512, 8, 128),
            v_cache=bf16(1, 8192, 8, 128),
            position=at(0),
            length=at(512),
        ),
        small(
            k=fp32(2, 7, 2, 4),
            k_cache=bf16(4, 2, 2, 4),
            position=at(3),
            length=at(6),
            block_table=TensorArg((2, 2), "int32"),
        ),
    ),
)
