import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy

import rlle


def exact_information(logits):
    """The difference of entropies, with enough digits to survive the cancellation."""
    with localcontext(prec=300):
        weights = [[Decimal(value).exp() for value in head] for head in logits.tolist()]
        heads = [[weight / sum(head) for weight in head] for head in weights]
        mean = [sum(column) / len(heads) for column in zip(*heads, strict=True)]
        entropies = [-sum(p * p.ln() for p in row) for row in (mean, *heads)]
        return float(entropies[0] - sum(entropies[1:]) / len(heads))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_matches_float64_entropies(dtype):
    logits = (3 * torch.randn(50, 10, 7)).to(dtype)
    probabilities = softmax(logits.double().numpy(), axis=2)
    total, aleatoric = entropy(probabilities.mean(1), axis=1), entropy(probabilities, axis=2).mean(1)
    np.testing.assert_allclose(rlle.decompose(logits), [total, aleatoric, total - aleatoric], rtol=1e-10)


@pytest.mark.parametrize("margin", [20, 40, 100, 300])
def test_saturated_logits_keep_their_order_and_size(margin):
    logits = torch.randn(8, 5, 3)
    logits[..., 0] += margin
    expected = [exact_information(image) for image in logits]
    assert min(expected) > 0
    np.testing.assert_allclose(rlle.decompose(logits).epistemic, expected, rtol=1e-9)


def test_sure_heads_that_disagree_give_log_of_their_number():
    for low in (-1e4, -math.inf):
        logits = torch.full((1, 4, 4), low)
        logits[0].fill_diagonal_(1e4)
        assert [float(part) for part in rlle.decompose(logits)] == pytest.approx([math.log(4), 0, math.log(4)])


@pytest.mark.parametrize("count", [1, 3])
def test_equal_heads_have_no_epistemic_uncertainty(count):
    assert not rlle.decompose(torch.randn(9, 1, 5).expand(9, count, 5)).epistemic.any()


def test_logits_without_a_head_axis_are_refused():
    with pytest.raises(ValueError, match="batch, heads, classes"):
        rlle.decompose(torch.randn(4, 5))
