"""The error target's bar on the confidence."""

import math

import numpy as np
import pytest
from scipy.stats import binomtest

from rlle.core import risk
from rlle.core.risk import images_for_error


def lowest_safe_score(scores, *others):
    return risk.lowest_safe_score(scores, *others, eligible=np.ones(len(scores), bool))


@pytest.mark.parametrize("distinct_scores", [12, 10**9])
@pytest.mark.parametrize("confidence", [0.5, 0.9, 0.99])
def test_a_looser_target_never_raises_the_bar(confidence, distinct_scores):
    rng = np.random.default_rng(0)
    moved = 0
    for count in (60, 170, 240, 700, 1500):
        scores = rng.integers(distinct_scores, size=count) / distinct_scores
        wrong = rng.random(count) < 0.005 + 0.2 * (1 - scores) ** 3
        bars = [lowest_safe_score(scores, wrong, target, confidence) for target in np.geomspace(0.002, 0.2, 120)]
        assert bars == sorted(bars, reverse=True)
        moved += len(set(bars))
    assert moved > 20


@pytest.mark.parametrize("count", [50, 140, 450, 1300])
def test_the_target_holds_where_every_bar_just_misses_it(count):
    """This is the worst case: any bar at all breaks the promise."""
    rng = np.random.default_rng(1)
    bars = [lowest_safe_score(scores, rng.random(count) < 0.0501, 0.05, 0.9) for scores in rng.random((500, count))]
    assert 0.02 < np.mean(np.array(bars) < math.inf) <= 0.1


@pytest.mark.parametrize(("share", "confidence", "needed"), [(0.01, 0.9, 230), (0.01, 0.95, 299), (0.05, 0.9, 45)])
def test_the_images_that_an_error_target_needs(share, confidence, needed):
    assert images_for_error(share, confidence) == needed
    p_values = [binomtest(0, count, share, "less").pvalue for count in (needed, needed - 1)]
    assert p_values[0] <= 1 - confidence < p_values[1]
    bars = [lowest_safe_score(np.arange(n) / n, np.zeros(n, bool), share, confidence) for n in (needed, needed - 1)]
    assert bars == [-math.inf, math.inf]


@pytest.mark.parametrize("count", [100, 400, 3000])
def test_the_error_target_holds_at_its_confidence_and_wastes_little(count):
    """A score s is wrong with probability (1 - s) / 4, so those above a bar b are with (1 - b) / 8."""
    rng, bars = np.random.default_rng(0), []
    for scores in rng.random((600, count)):
        bars.append(np.clip(lowest_safe_score(scores, rng.random(count) < (1 - scores) / 4, 0.05, 0.9), 0, 1))
    assert np.mean((1 - np.array(bars)) / 8 > 0.05) <= 0.1
    if count == 3000:  # The best possible bar accepts 40%.
        assert 1 - np.mean(bars) > 0.25


def test_one_confident_mistake_does_not_end_all_automation_and_ties_count_together():
    scores = np.arange(1000.0)
    assert lowest_safe_score(scores, scores == 999, 0.05, 0.9) == -math.inf
    assert lowest_safe_score(np.ones(1000), scores >= 800, 0.05, 0.9) == math.inf


def test_the_target_holds_among_the_eligible_where_the_others_are_all_right():
    rng = np.random.default_rng(2)
    bars = []
    for scores in rng.random((400, 600)):
        eligible = rng.random(600) < 0.5
        bars.append(risk.lowest_safe_score(scores, eligible & (rng.random(600) < 0.0501), 0.05, 0.9, eligible))
    assert np.mean(np.array(bars) < math.inf) <= 0.1
