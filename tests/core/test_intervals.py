import numpy as np
import pytest
import torch
from scipy import stats

from rlle.core.intervals import auroc_interval, mean_interval, share_interval
from rlle.core.metrics import accuracy_when_rejecting, reliability


def test_a_mean_has_the_normal_interval():
    values = torch.randn(500).double()
    expected = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    assert list(mean_interval(values).values()) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("hits", [0, 60, 300])
def test_a_share_has_the_binomial_interval(hits):
    low, high = share_interval(torch.arange(300) < hits).values()
    assert low == 0 if hits == 0 else stats.binom.sf(hits - 1, 300, low) == pytest.approx(0.025)
    assert high == 1 if hits == 300 else stats.binom.cdf(hits, 300, high) == pytest.approx(0.025)


def test_two_images_prove_little_however_well_they_are_told_apart():
    assert auroc_interval(torch.zeros(500), torch.ones(2)) == {"low": pytest.approx(0.025**0.5), "high": 1}


def test_the_auroc_interval_is_that_of_a_plain_bootstrap_with_ties_too():
    known, strange = torch.randn(120).round().double(), (torch.randn(60) + 1).round().double()

    def auroc(a, b):
        return np.mean((b[:, None] > a) + 0.5 * (b[:, None] == a))

    plain = stats.bootstrap((known.numpy(), strange.numpy()), auroc, method="percentile", random_state=0)
    assert list(auroc_interval(known, strange).values()) == pytest.approx(list(plain.confidence_interval), abs=0.012)


def test_rejection_drops_the_most_doubtful_first():
    doubt, correct = torch.tensor([0.1, 0.9, 0.5, 0.2]), torch.tensor([True, False, False, True])
    assert accuracy_when_rejecting(doubt, correct).tolist() == pytest.approx([1 / 2, 2 / 3, 1, 1])


def test_reliability_has_one_point_for_each_bin_in_use():
    points = reliability(torch.tensor([0.55, 0.95, 1.0]), torch.tensor([True, True, False]), bins=10)
    assert torch.stack(points).flatten().tolist() == pytest.approx([0.55, 0.975, 1, 0.5, 1, 2])
