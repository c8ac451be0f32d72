from math import prod

from support.recounts import Tally, recounts
from support.recounts.attention import differences, walk_pages


@recounts("paged_kv_write")
def paged_kv_write(a):
    tally = Tally(0, dict.fromkeys(["k", "v", "k_cache", "v_cache", "k_scale", "v_scale"], 0))
    tally.writes = {"k_cache": 0, "v_cache": 0}
    for slot in a.slot_mapping.values:
        for name in ("k", "v") if slot != -1 else ():
            values = prod(a.k.shape[1:])
            tally.reads[name] += values
            tally.reads[f"{name}_scale"] = 1
            tally.writes[f"{name}_cache"] += values
            tally.flops += 2 * values if a.k_scale else 0
    return tally


@recounts("mla_kv_write")
def mla_kv_write(a):
    latent, rope, table_rows = a.kv_c.shape[1], a.k_pe.shape[1], set()
    reads = dict.fromkeys(["kv_c", "k_pe", "kv_cache", "kv_scale", "positions"], 0)
    tally = Tally(0, reads, {"kv_cache": 0})
    for token, slot in enumerate(a.slot_mapping.values):
        if slot == -1:
            continue
        reads["kv_c"] += latent
        reads["k_pe"] += rope
        reads["kv_scale"] = 1
        tally.writes["kv_cache"] += latent + rope
        tally.flops += 2 * (latent + rope) if a.kv_scale else 0
        if a.fuse_rope:
            tally.flops += 3 * rope
            reads["positions"] += 1
            table_rows.add(a.positions.values[token])
    reads["cos_sin_cache"] = len(table_rows) * rope
    return tally


@recounts("paged_kv_gather")
def paged_kv_gather(a):
    positions = [
        [at + (a.seq_starts.values[request] if a.seq_starts else 0) for at in range(size)]
        for request, size in enumerate(differences(a.cu_seqlens))
    ]
    rows, entries = walk_pages(a, a.kv_cache.shape[1], positions)
    width = prod(a.kv_cache.shape[2:])
    flops = sum(width for request in positions for _ in request if a.kv_scale)
    return Tally(flops, {"kv_cache": rows * width, "block_table": entries, "out": 0})
