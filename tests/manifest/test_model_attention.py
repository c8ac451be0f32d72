"""The attention of compiled models: its count under any mask, and its numbers through any store."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.recounts import recount
from workbench.manifest import entry
from workbench.manifest.stores import at
from workbench.manifest.workload import fp32

rules = st.one_of(
    st.just({}),
    st.builds(dict, window=st.integers(1, 9)),
    st.builds(dict, chunk=st.integers(1, 9)),
)


@given(rule=rules, position=st.integers(0, 20), tokens=st.integers(1, 12))
def test_any_mask_is_counted_as_a_loop_counts_it(rule, position, tokens):
    store = fp32(2, 32, 2, 4)
    args = {"q": fp32(2, tokens, 4, 4), "k": store, "v": store, "position": at(position)}
    args |= {"is_causal": True, **rule}
    least = entry("attention").roofline(args)
    counted = (least.flops, least.in_const_bytes, least.in_bytes, least.out_bytes)
    assert counted == recount(entry("attention"), args)


@settings(max_examples=30)
@given(window=st.integers(1, 6), chunks=st.lists(st.integers(1, 8), min_size=1, max_size=5))
def test_chunks_through_a_paged_ring_equal_dense_attention(window, chunks):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, sum(chunks), 2, 4)
    distance = torch.arange(sum(chunks))[:, None] - torch.arange(sum(chunks))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(1, 2) for each in (q, k, v)), (distance >= 0) & (distance < window)
    ).transpose(1, 2)
    k_cache, v_cache = torch.zeros(2, 6, 2, 2, 4)
    place = {"block_table": torch.tensor([[4, 0, 3], [1, 5, 2]])}
    start = 0
    for count in chunks:
        new, place["position"] = slice(start, start + count), torch.tensor(start)
        fresh = {"k_new": k[:, new], "v_new": v[:, new], "is_causal": True, "window": window}
        (found,) = entry("attention").reference(q=q[:, new], k=k_cache, v=v_cache, **fresh, **place)
        stores = {"k_cache": k_cache, "v_cache": v_cache, "length": torch.tensor(count)}
        entry("kv_write").reference(k=k[:, new], v=v[:, new], **stores, **place)
        torch.testing.assert_close(found, expected[:, new])
        start += count
