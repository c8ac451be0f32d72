"""Masks against transformers' logits warpers; draws against their target distributions."""

import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from workbench.simulator import ops

LOGITS = 2 * torch.randn(5, 300, generator=torch.Generator().manual_seed(0))
K, P = torch.tensor([1, 7, 50, 300, 999]), torch.tensor([0.0, 0.3, 0.8, 0.95, 1.0])
DRAWS = 20_000


def warped(logits, warper, settings):
    rows = zip(logits.split(1), settings.tolist(), strict=True)
    return torch.cat([warper(setting)(None, row) for row, setting in rows])


def pair(seed, offset=0):
    return torch.tensor([seed]), torch.tensor([offset])


def assert_drawn_from(tokens, weights):
    counts, possible = tokens.bincount(minlength=len(weights)), weights > 0
    assert not counts[~possible].any()
    expected = weights[possible].double() * len(tokens) / weights.double().sum()
    assert chisquare(counts[possible], expected).pvalue > 0.001


def test_masks_equal_the_warpers():
    assert ops.top_k_mask(LOGITS, K).equal(warped(LOGITS, TopKLogitsWarper, K))
    assert ops.top_p_mask(LOGITS, P).equal(warped(LOGITS, TopPLogitsWarper, P))
    assert ops.min_p_mask(LOGITS, P).equal(warped(LOGITS, MinPLogitsWarper, P))
    both = warped(warped(LOGITS, TopKLogitsWarper, K), TopPLogitsWarper, P.flip(0))
    assert ops.top_k_top_p_mask(LOGITS, K, P.flip(0)).equal(both)


def test_ties_stay_or_go_together():
    logits = torch.tensor([[0.2, 0.5, 0.1, 0.2]]).log()
    assert ops.top_k_mask(logits, torch.tensor([2])).isfinite().tolist() == [[1, 1, 0, 1]]
    assert ops.top_p_mask(logits, torch.tensor([0.55])).isfinite().tolist() == [[1, 1, 0, 1]]
    assert ops.top_p_mask(logits, torch.tensor([0.45])).isfinite().tolist() == [[0, 1, 0, 0]]


def test_sampling_follows_the_weights_and_its_seed():
    weights = torch.tensor([0, 3, 1, 0, 0.5, 2, 0])
    probs = weights.expand(DRAWS, -1)
    drawn = ops.sample_from_probs(probs, *pair(1))
    assert_drawn_from(drawn, weights)
    assert drawn.equal(ops.sample_from_probs(probs, *pair(1)))
    assert not any(
        drawn.equal(ops.sample_from_probs(probs, *other)) for other in (pair(2), pair(1, 1))
    )


@pytest.mark.parametrize("same", [False, True], ids=["a poor draft", "a perfect draft"])
def test_speculative_sampling_reproduces_the_target(same):
    target = torch.tensor([[0.1, 0.5, 0, 0.4], [0.3, 0.1, 0.4, 0.2], [0.6, 0, 0.2, 0.2]])
    draft = target[:2] if same else torch.tensor([[0.4, 0.1, 0.3, 0.2], [0, 0.5, 0.25, 0.25]])
    ids = draft.multinomial(DRAWS, True, generator=torch.Generator().manual_seed(0)).T.int()
    tokens, accepted = ops.chain_speculative_sampling(
        draft.expand(DRAWS, -1, -1), ids, target.expand(DRAWS, -1, -1), *pair(3)
    )
    for place, weights in enumerate(target):
        assert_drawn_from(tokens[accepted >= place, place], weights)
        assert (tokens[accepted < place, place] == -1).all()
    chance = torch.minimum(draft[0], target[0]).sum()
    assert (accepted > 0).float().mean() == pytest.approx(chance, abs=0.015)
