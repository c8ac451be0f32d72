"""The everyday and quantisation references, on real numbers."""

import pytest
import torch
from torch.testing import assert_close

from workbench.simulator import ops


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_gemm_batches_transposes_and_adds():
    a, b, bias = torch.randn(2, 8, 5), torch.randn(3, 1, 4, 8), torch.randn(4)
    assert_close(ops.gemm(a, b, bias, True, True), torch.einsum("jkm,iank->ijmn", a, b) + bias)


def test_norms_and_activations():
    x, weight, bias = torch.randn(3, 8), torch.randn(8), torch.randn(8)
    assert_close(ops.rms_norm(x, weight, 0.1, 1.0), torch.rms_norm(x, [8], 1 + weight, 0.1))
    centred = x - x.mean(1, keepdim=True)
    assert_close(
        ops.layer_norm(x, weight, bias, 0.1), torch.rms_norm(centred, [8], weight, 0.1) + bias
    )
    assert_close(ops.softmax(x, 0), x.exp() / x.exp().sum(0))
    assert_close(ops.silu_and_mul(x), x[:, :4] * x[:, :4].sigmoid() * x[:, 4:])


def test_rope_against_transformers():
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama as llama

    x, positions = torch.randn(3, 2, 12), torch.tensor([0, 9, 4])
    cos, sin = llama.LlamaRotaryEmbedding(LlamaConfig(head_dim=8))(x, positions[None])
    turned, _ = llama.apply_rotary_pos_emb(x[..., :8], x[..., :8], cos[0], sin[0])
    assert_close(ops.rope(x, positions, rotary_dim=8), torch.cat((turned, x[..., 8:]), -1))


def test_qk_norm_rope_is_a_norm_and_then_a_rope():
    qkv, (q_weight, k_weight), positions = (
        torch.randn(3, 32),
        torch.randn(2, 8),
        torch.tensor([2, 0, 2]),
    )
    angles = torch.arange(3.0)[:, None] * torch.tensor([1, 0.01])
    q, k, v = qkv.view(3, 4, 8).clone().split([2, 1, 1], 1)
    normed = torch.cat((ops.rms_norm(q, q_weight), ops.rms_norm(k, k_weight)), 1)
    ops.qk_norm_rope(
        qkv, q_weight, k_weight, torch.cat((angles.cos(), angles.sin()), 1), positions, 2, 1
    )
    assert_close(qkv.view(3, 4, 8), torch.cat((ops.rope(normed, positions, 4), v), 1))


@pytest.fixture
def matrix():
    """Rows of very different sizes, short blocks at the edges, and groups of zeros."""
    x = torch.randn(130, 200) * torch.logspace(-3, 3, 130)[:, None]
    x[5], x[128:, 128:] = 0, 0
    return x


def blocks(x, rows, columns):
    return [block for band in x.split(rows) for block in band.split(columns, 1)]


@pytest.mark.parametrize(
    ("unit", "block"), [("tensor", (130, 200)), ("channel", (1, 200)), ("block", (1, 128))]
)
@pytest.mark.parametrize("gain", [1, 0])
def test_int8_stays_within_half_a_step(matrix, unit, block, gain):
    x = matrix * gain
    q, scale = getattr(ops, f"int8_quant_per_{unit}")(x)
    back = getattr(ops, f"int8_dequant_per_{unit}")(q, scale, torch.float32)
    for own, error, step in zip(
        blocks(x, *block), blocks(back - x, *block), scale.flatten(), strict=True
    ):
        assert step == (own.abs().max() / 127 or 1)
        assert error.abs().max() <= 0.5001 * step * own.any()


def test_int8_rounds_half_to_even():
    q, _ = ops.int8_quant_per_tensor(torch.tensor([[0.5, 1.5, 2.5, -127]]))
    assert q.tolist() == [[0, 2, 2, -127]]


def test_smooth_quant_stays_within_half_a_step(matrix):
    smooth = torch.rand(200) + 0.5
    q, scale = ops.smooth_quant(matrix, smooth)
    assert ((q * scale[:, None] - matrix / smooth).abs() <= 0.5001 * scale[:, None]).all()
    assert q.abs().amax(1).tolist() == [0 if row == 5 else 127 for row in range(130)]
    assert scale[5] == 1


def test_fp8_stays_within_half_a_unit_in_the_last_place(matrix):
    q, scale = ops.fp8_quant_per_block(matrix)
    tiles = blocks(matrix, 128, 128), blocks(q.float(), 128, 128), scale.flatten()
    for own, codes, step in zip(*tiles, strict=True):
        assert step == (own.abs().max() / 448 or 1)
        assert ((codes * step - own).abs() <= 1.001 * (own.abs() / 16).clamp(min=step / 1024)).all()


def test_int4_is_within_half_a_step_but_at_the_top(matrix):
    matrix[6] = 3.25
    packed, params = ops.int4_quant_per_group(matrix, 50)
    nibbles = torch.stack((packed.view(torch.uint8) // 16, packed.view(torch.uint8) % 16), -1)
    codes = ((nibbles.int() + 8) % 16 - 8).view(-1, 50)
    groups, (step, centre) = matrix.view(-1, 50), params.split(1, 1)
    assert_close(
        step[:, 0], torch.stack([(g.max() - g.min()) / 16 or torch.tensor(1.0) for g in groups])
    )
    error = (codes * step + centre - groups).abs() / step
    assert (error <= torch.where(codes == 7, 1.001, 0.501)).all()
    assert not error[20:28].any()
