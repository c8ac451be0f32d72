"""The ATen rules, driven by torch itself so that they meet the real schemas."""

import pytest
import torch
from torch.nn import functional as F

from workbench.manifest import TensorArg, aten, entry
from workbench.manifest.aten import aten_rule
from workbench.perf_counter import count

ROWS = torch.tensor([1, 0])
PLACES = torch.zeros(2, 4, 8, 1, dtype=torch.long)

# A function of a [2, 4, 8, 8] tensor (512 elements), and its FLOPs by hand.
CASES = {
    "sigmoid": (torch.sigmoid, 4 * 512),
    "silu": (F.silu, 5 * 512),
    "gelu": (lambda x: F.gelu(x, approximate="tanh"), 9 * 512),
    "scaled add": (lambda x: x.add(x, alpha=2), 2 * 512),
    "clamp": (lambda x: x.clamp(0, 1).clamp(min=0), 3 * 512),
    "where": (lambda x: torch.where(x > 0, x, 0), 2 * 512),
    "complex": (lambda x: torch.view_as_real(torch.view_as_complex(x.view(-1, 2)) * 1j), 6 * 256),
    "mean": (lambda x: x.mean(-1), 512 + 64),
    "cumsum": (lambda x: x.cumsum(1), 512),
    "topk": (lambda x: x.topk(2).values, 512),
    "sort": (lambda x: x.sort(1).values, 2 * 512),
    "log softmax": (lambda x: x.log_softmax(1), 5 * 512),
    "group norm": (lambda x: F.group_norm(x, 2, x[0, :, 0, 0].contiguous()), 6 * 512),
    "batch norm": (lambda x: F.batch_norm(x, None, None, training=True), 5 * 512),
    "cross entropy": (lambda x: F.cross_entropy(x.flatten(1), ROWS), 5 * 512 + 2),
    "glu": (F.glu, 5 * 256),
    "max pool": (lambda x: F.max_pool2d(x, 2), 4 * 128),
    "average pool": (lambda x: F.avg_pool2d(x, (2, 4)), 9 * 64),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, 2), 512 + 32),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), 0),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), 7 * 2048),
    "pads": (lambda x: F.pad(F.pad(x, (1, 1)), (1, 1, 1, 1), "reflect"), 0),
    "copies": (lambda x: torch.cat((x.tril(), x.flip(0), x.roll(1))).repeat(1, 2, 1, 1), 0),
    "windows": (lambda x: F.unfold(x, 2).unfold(1, 2, 1).double(), 0),
    "gathers": (lambda x: x.gather(3, PLACES).index_select(0, ROWS)[:, ROWS], 0),
    "mask": (lambda x: x[x > 0], 512),
    "scatter add": (lambda x: x.scatter_add(3, PLACES, x[..., :1]), 64),
    "baddbmm": (lambda x: x[0].baddbmm(x[0], x[1], beta=2, alpha=3), 256 * (16 + 3)),
    "vectors": (lambda x: (x[0, 0] @ x[0, 0, 0]) @ x[0, 0, 1], 128 + 16),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), 8 * (64 * 37 + 64)),
}


@pytest.mark.parametrize(("function", "flops"), CASES.values(), ids=CASES)
def test_forward_flops_by_hand_and_a_rule_for_every_backward_op(function, flops):
    x = torch.randn(2, 4, 8, 8, requires_grad=True)
    assert count(function, x).total.flops == flops
    assert not count(lambda: function(x).sum().backward()).unpriced


def test_aten_and_entries_agree():
    x, weight = torch.randn(3, 8), torch.randn(8)
    softmax = entry("softmax").roofline({"x": TensorArg.of(x)})
    assert count(F.softmax, x, -1).total.flops == softmax.flops
    norm = entry("layer_norm").roofline({"x": TensorArg.of(x), "weight": TensorArg.of(weight)})
    assert count(F.layer_norm, x, [8], weight).total.flops == norm.flops


def test_a_triangle_reads_only_what_it_keeps():
    x = torch.ones(2, 4, 6)
    for diagonal in (-5, -1, 0, 2, 7):
        for triangle in (torch.tril, torch.triu):
            assert count(triangle, x, diagonal).total.in_bytes == 4 * triangle(x, diagonal).sum()


def test_every_row_is_an_op_of_torch():
    assert [name for name in aten._RULES if not hasattr(torch.ops.aten, name.split(".")[0])] == []


@pytest.mark.parametrize(
    ("op", "name", "category"),
    [
        ("aten.add_.Tensor", "add", "pointwise"),
        ("aten.add.out", "add", "pointwise"),
        ("aten.__iand__.Tensor", "__and__", "pointwise"),
        ("aten.max.other", "max", "pointwise"),
        ("aten.max.dim", "max", "reduction"),
        ("aten.index_put_.default", "index_put", "gather"),
    ],
)
def test_variants_resolve_to_their_functional_form(op, name, category):
    assert (aten_rule(op).name, aten_rule(op).category) == (name, category)


@pytest.mark.parametrize(
    "op",
    [
        "aten.from_file.default",
        "aten._print.default",
        "aten.rand.default",
        "aten.set_.default",
        "other.add.Tensor",
        "add",
    ],
)
def test_ops_with_outside_effects_and_other_libraries_ops_have_no_rule(op):
    assert aten_rule(op) is None
