"""The attention and cache references, against torch's SDPA and transformers' own code."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from support.recounts.attention import seen_keys
from workbench.manifest import entry, example_inputs
from workbench.simulator import ops


def small_calls(name):
    """Each small workload's inputs, with bf16 widened so that rounding hides nothing."""
    for workload in entry(name).workloads:
        if workload.is_small:
            args = entry(name).with_defaults(example_inputs(entry(name), workload))
            narrow = {
                key for key, each in args.items() if getattr(each, "dtype", 0) == torch.bfloat16
            }
            yield {key: each.float() if key in narrow else each for key, each in args.items()}


def sdpa(q, k, v, a):
    """[tokens, heads, width] in and out, then the lse, under the options in `a`."""
    window = a.get("window_size_left", -1), a.get("window_size_right", -1)
    bias = torch.full((q.shape[1], len(q), len(k)), -torch.inf)
    for query, keys in enumerate(seen_keys(len(q), len(k), a.get("is_causal"), *window)):
        bias[:, query, keys] = 0
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    scores = q @ k.repeat_interleave(len(q) // len(k), 0).mT
    scores *= a.get("sm_scale") or q.shape[-1] ** -0.5
    if cap := a.get("softcap"):
        bias += cap * (scores / cap).tanh() - scores
    o = F.scaled_dot_product_attention(q, k, v, bias, scale=a.get("sm_scale"), enable_gqa=True)
    return o.transpose(0, 1), (scores + bias).logsumexp(-1)


def unpaged(cache, pages, scale=None):
    return cache.float()[pages.long()].flatten(0, 1) * (1 if scale is None else scale)


@pytest.mark.parametrize("a", list(small_calls("gqa_dense")))
def test_dense_attention(a):
    expected = [sdpa(*qkv, a)[0] for qkv in zip(a["q"], a["k"], a["v"], strict=True)]
    assert_close(ops.gqa_dense(**a), torch.stack(expected))


@pytest.mark.parametrize("a", list(small_calls("gqa_paged")))
def test_paged_attention(a):
    o = ops.gqa_paged(**a)
    for request, (start, stop) in enumerate(pairwise(a["cu_seqlens_q"])):
        pages, size = a["block_table"][request], a["cache_seqlens"][request]
        k, v = (unpaged(a[f"{n}_cache"], pages, a[f"{n}_scale"])[:size] for n in "kv")
        assert_close(o[start:stop], sdpa(a["q"][start:stop], k, v, a)[0])


@pytest.mark.parametrize("a", list(small_calls("mla_paged_decode")))
def test_latent_decode(a):
    o, lse = ops.mla_paged_decode(**a)
    for request, size in enumerate(a["cache_seqlens"]):
        k = unpaged(a["kv_cache"], a["block_table"][request], a["kv_scale"])[:size, None]
        expected = sdpa(a["q"][request], k, k[..., : a["kv_lora_rank"]], a)
        assert_close((o[request], lse[request]), expected)


@pytest.mark.parametrize("a", list(small_calls("mla_varlen_prefill")))
def test_variable_length_prefill(a):
    o, lse = ops.mla_varlen_prefill(**a)
    k = torch.stack([torch.cat((head, a["k_pe"]), 1) for head in a["k_nope"].unbind(1)], 1)
    for own in (slice(*bounds) for bounds in pairwise(a["cu_seqlens"])):
        assert_close((o[own], lse[:, own]), sdpa(a["q"][own], k[own], a["v"][own], a))


def test_sparse_decode():
    torch.manual_seed(0)
    latents, scales = torch.randn(6, 512).to(torch.float8_e4m3fn), torch.rand(6, 4)
    rope, q = torch.randn(6, 64).bfloat16(), torch.randn(1, 2, 3, 576)
    cache = torch.cat([part.view(torch.uint8) for part in (latents, scales, rope)], 1)
    keys = torch.cat((latents.float() * scales.repeat_interleave(128, 1), rope.float()), 1)
    table, indices = torch.tensor([[2, 0]]), torch.tensor([[[3, -1, 0, 3], [-1] * 4]])
    o, lse = ops.dsa_paged_decode(q, cache.view(3, 2, 656), table, torch.tensor([4]), indices)
    k = keys[[1, 4, 1], None]
    assert_close((o[0, :1], lse[0, :, :1]), sdpa(q[0, :1], k, k[..., :512], {}))
    assert not o[0, 1].any() and lse[0, :, 1].isneginf().all()


def test_merged_states_are_one_attention_over_all_keys():
    q, k, v = torch.randn(3, 7, 2, 8, generator=torch.Generator().manual_seed(0))
    (v_a, s_a), (v_b, s_b) = (sdpa(q, k[part], v[part], {}) for part in (slice(3), slice(3, 7)))
    o, lse = sdpa(q, k, v, {})
    assert_close(ops.merge_attention_states(v_a, s_a.T, v_b, s_b.T), (o, lse.T))
    empty = torch.full_like(v_a, torch.nan), torch.full_like(s_a.T, -torch.inf)
    assert_close(ops.merge_attention_states(v_a, s_a.T, *empty), (v_a, s_a.T))
    assert_close(ops.merge_attention_states(*empty, *empty), (torch.zeros_like(o), empty[1]))


def test_a_write_stores_only_tokens_with_a_slot_and_saturates():
    k = torch.tensor([1.0, 2, 1e6]).view(3, 1, 1)
    k_cache, v_cache = (torch.zeros(2, 2, 1, 1, dtype=torch.float8_e4m3fn) for _ in range(2))
    scales = torch.tensor([0.5]), torch.tensor([2.0])
    ops.paged_kv_write(k, -k, k_cache, v_cache, torch.tensor([2, -1, 1]), *scales)
    assert k_cache.float().flatten().tolist() == [0, 448, 2, 0]
    assert v_cache.float().flatten().tolist() == [0, -448, -0.5, 0]


@pytest.mark.parametrize(
    ("layout", "stored"), [("neox", [-3, 2, 1, 4]), ("interleaved", [-2, 1, 3, 4])]
)
def test_a_latent_write_rotates_only_the_stored_copy(layout, stored):
    k_pe, cache = torch.tensor([[1.0, 2, 3, 4]] * 2), torch.zeros(1, 2, 5)
    quarter_turn_of_the_first_pair = torch.tensor([[9.0, 9, 9, 9], [0, 1, 1, 0]])
    rope = torch.tensor([99, 1]), quarter_turn_of_the_first_pair, True, layout
    ops.mla_kv_write(torch.full((2, 1), 7.0), k_pe, cache, torch.tensor([-1, 1]), None, *rope)
    assert cache[0].tolist() == [[0] * 5, [7, *stored]]
    assert k_pe[1].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("a", list(small_calls("paged_kv_gather")))
def test_gather(a):
    ops.paged_kv_gather(**a)
    for request, (start, stop) in enumerate(pairwise(a["cu_seqlens"])):
        first = 0 if a["seq_starts"] is None else a["seq_starts"][request]
        rows = unpaged(a["kv_cache"], a["block_table"][request], a["kv_scale"])
        assert_close(a["out"][start:stop], rows[first:][: stop - start])


@pytest.mark.parametrize("a", list(small_calls("kimi_delta_attention")))
def test_kimi_delta_attention_against_transformers(a):
    from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

    o, states = ops.kimi_delta_attention(**a)
    q, k = (a[name].repeat_interleave(2, 2) for name in "qk")
    g, beta = a["g"], a["beta"]
    if a["use_gate_in_kernel"]:
        rate, g = a["A_log"].exp().view(-1, 1), g + a["dt_bias"].view(4, 4)
        g = a["lower_bound"] * (rate * g).sigmoid() if a["lower_bound"] else -rate * F.softplus(g)
        beta = beta.sigmoid() * (1 + a["allow_neg_eigval"])
    gain = a["scale"] / 4**-0.5 if a["scale"] else 1
    offsets = [0, q.shape[1]] if a["cu_seqlens"] is None else a["cu_seqlens"]
    expected = [
        recurrent_kimi_delta_attention(
            *(each[:, start:stop] for each in (q, k, a["v"], g, beta)),
            initial_state=a["initial_state"],
            output_final_state=True,
            use_qk_l2norm_in_kernel=a["use_qk_l2norm_in_kernel"],
        )
        for start, stop in pairwise(offsets)
    ]
    assert_close(o, gain * torch.cat([part for part, _ in expected], 1))
    assert_close(states, torch.cat([state for _, state in expected]))
