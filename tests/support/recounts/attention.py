from support.recounts import Tally, recounts


def seen_keys(queries, keys, causal, left=-1, right=-1):
    """For each query, the keys that it sees."""
    return [
        [
            key
            for key in range(keys)
            if not (causal and key > at)
            and not (left != -1 and at - key > left)
            and not (right != -1 and key - at > right)
        ]
        for at in range(keys - queries, keys)
    ]


def flops_of(seen, heads, key_width, value_width, softcap=None):
    flops = 0
    for keys in seen:
        for _ in keys:
            flops += 2 * key_width + 2 * value_width + (8 if softcap else 5)
        flops += value_width if keys else 0
    return heads * flops


def walk_pages(a, page_size, positions_by_request):
    """How many distinct cache rows and table entries those positions reach."""
    rows, entries = set(), set()
    for request, positions in enumerate(positions_by_request):
        for position in positions:
            rows.add((a.block_table.values[request][position // page_size], position % page_size))
            entries.add((request, position // page_size))
    return len(rows), len(entries)


def differences(offsets):
    return [offsets.values[i + 1] - offsets.values[i] for i in range(offsets.shape[0] - 1)]


def flat(lists):
    return [item for items in lists for item in items]


@recounts("gqa_dense")
def gqa_dense(a):
    (batch, queries, heads, width), (_, keys, kv_heads, _) = a.q.shape, a.k.shape
    seen = seen_keys(queries, keys, a.is_causal, a.window_size_left, a.window_size_right)
    read = batch * len(set(flat(seen))) * kv_heads * width
    return Tally(batch * flops_of(seen, heads, width, width, a.softcap), {"k": read, "v": read})


@recounts("gqa_paged")
def gqa_paged(a):
    _, page_size, kv_heads, width = a.k_cache.shape
    seen = [
        seen_keys(queries, keys, a.is_causal, a.window_size_left, a.window_size_right)
        for queries, keys in zip(differences(a.cu_seqlens_q), a.cache_seqlens.values, strict=True)
    ]
    rows, entries = walk_pages(a, page_size, map(flat, seen))
    read = rows * kv_heads * width
    flops = flops_of(flat(seen), a.q.shape[1], width, width, a.softcap)
    return Tally(flops, {"k_cache": read, "v_cache": read, "block_table": entries})


@recounts("mla_paged_decode")
def mla_paged_decode(a):
    batch, queries, heads, width = a.q.shape
    seen = [seen_keys(queries, keys, a.is_causal) for keys in a.cache_seqlens.values]
    rows, entries = walk_pages(a, a.kv_cache.shape[1], map(flat, seen))
    flops = flops_of(flat(seen), heads, width, a.kv_lora_rank)
    flops += batch * queries * heads if a.kv_scale else 0
    return Tally(flops, {"kv_cache": rows * width, "block_table": entries})


@recounts("mla_varlen_prefill")
def mla_varlen_prefill(a):
    seen = flat(seen_keys(size, size, a.is_causal) for size in differences(a.cu_seqlens))
    return Tally(flops_of(seen, *a.q.shape[1:], a.v.shape[2]))


@recounts("dsa_paged_decode")
def dsa_paged_decode(a):
    heads = a.q.shape[2]
    seen = [[[i for i in listed if i != -1] for listed in request] for request in a.indices.values]
    rows, entries = walk_pages(a, a.kv_cache.shape[1], map(flat, seen))
    queries = sum(1 for keys in flat(seen) if keys)
    reads = {"q": queries * heads * 576, "kv_cache": rows * 656, "block_table": entries}
    return Tally(flops_of(flat(seen), heads, 576, 512) + 512 * rows, reads)
