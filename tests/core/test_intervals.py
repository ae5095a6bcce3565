import numpy as np
import pytest
import torch
from scipy import stats

from rlle.core.intervals import Share, auroc_interval, mean_interval, share_change_interval, share_interval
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


def test_the_change_of_a_share_has_bonett_and_prices_interval():
    before = torch.tensor([True] * 50 + [True] * 2 + [False] * 7 + [False] * 21)
    after = torch.tensor([True] * 50 + [False] * 2 + [True] * 7 + [False] * 21)
    lost, gained = 3 / 82, 8 / 82
    margin = 1.959964 * np.sqrt((lost + gained - (gained - lost) ** 2) / 82)
    expected = {"low": gained - lost - margin, "high": gained - lost + margin}
    assert share_change_interval(Share.of(before), Share.of(after)) == pytest.approx(expected)


@pytest.mark.parametrize("count", [30, 400])
def test_the_change_of_the_errors_among_ok_is_covered_and_pairing_narrows_it(count):
    """By difficulty, one model is ok below 0.9 and wrong above 0.7, the other below 0.8 and above 0.72."""
    truth = 0.08 / 0.8 - 0.2 / 0.9
    paired, shuffled = [], []
    for difficulty in torch.rand(400, count):
        before = Share.of(difficulty > 0.7, difficulty < 0.9)
        for found, other in ((paired, difficulty), (shuffled, difficulty[torch.randperm(count)])):
            found.append(share_change_interval(before, Share.of(other > 0.72, other < 0.8)))
    assert np.mean([each["low"] <= truth <= each["high"] for each in paired]) > 0.92
    widths = [np.mean([each["high"] - each["low"] for each in found]) for found in (paired, shuffled)]
    assert widths[0] < 0.85 * widths[1]


def test_six_equal_shots_of_each_part_prove_no_more_than_the_parts():
    hits, later, values = torch.rand(40) < 0.3, torch.rand(40) < 0.5, torch.randn(40).double()
    parts = torch.arange(40).repeat(6)
    assert share_interval(hits[parts], parts) == pytest.approx(share_interval(hits))
    assert mean_interval(values[parts], parts) == pytest.approx(mean_interval(values))
    of_shots = share_change_interval(Share.of(hits[parts]), Share.of(later[parts]), parts)
    assert of_shots == pytest.approx(share_change_interval(Share.of(hits), Share.of(later)))
    strange = torch.randn(40).double() + 1
    of_shots = auroc_interval(values[parts], strange[parts], parts, parts)
    assert of_shots == pytest.approx(auroc_interval(values, strange), abs=0.02)
    assert auroc_interval(values[parts], strange[parts] + 99, parts, parts)["low"] == pytest.approx(0.025 ** (1 / 40))


def test_intervals_cover_the_truth_with_groups_of_any_size():
    groups = torch.arange(30).repeat_interleave(torch.tensor([1, 3, 20]).repeat(10))
    shares, changes = [], []
    for difficulty in torch.rand(300, 30)[:, groups]:
        shares.append(share_interval(difficulty < 0.2, groups))
        changes.append(share_change_interval(Share.of(difficulty < 0.2), Share.of(difficulty < 0.4), groups))
    for intervals in (shares, changes):
        assert np.mean([each["low"] <= 0.2 <= each["high"] for each in intervals]) > 0.93
