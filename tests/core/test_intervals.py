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
    expected = stats.binomtest(hits, 300).proportion_ci()
    tolerance = 0.008 if hits == 60 else 1e-9
    assert list(share_interval(torch.arange(300) < hits).values()) == pytest.approx(expected, abs=tolerance)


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
