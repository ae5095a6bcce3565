from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from rlle.core import drift


def draw(rng, count, shares):
    """Images of some classes look far more novel than those of others."""
    classes = rng.choice(len(shares), count, p=np.divide(shares, np.sum(shares)))
    return rng.normal(classes % 3, 1), classes


def test_one_class_gives_the_exact_permutation_p_value_and_cliffs_delta():
    reference, batch = np.array([1.0, 2, 2, 4, 5, 7, 9]), np.array([2.0, 8, 10])
    surprise = -np.log(stats.rankdata(-np.r_[reference, batch]))
    exact = np.mean([sum(rows) >= surprise[7:].sum() - 1e-9 for rows in combinations(surprise, 3)])
    result = drift.unfamiliarity(reference, np.zeros(7, int), batch, np.zeros(3, int))
    assert result.p_value == pytest.approx(exact, abs=0.012)
    assert result.effect_size == pytest.approx(np.sign(batch[:, None] - reference).mean())


@pytest.mark.parametrize(
    ("before", "after", "digits"),
    [([1, 1, 1], [1, 1, 1], 9), ([1, 1, 1], [1, 1, 1], 0), ([1, 1, 1], [1, 0, 9], 9), ([1] * 60, [1] * 60, 9)],
    ids=["unchanged", "ties", "another class mix", "many classes"],
)
def test_familiar_batches_stay_within_the_level(before, after, digits, monkeypatch):
    monkeypatch.setattr(drift, "PERMUTATIONS", 99)
    rng, alarms = np.random.default_rng(0), []
    for _ in range(600):
        (reference, old), (batch, new) = draw(rng, 150, before), draw(rng, 100, after)
        alarms.append(drift.unfamiliarity(reference.round(digits), old, batch.round(digits), new).p_value <= 0.1)
    assert 0.06 < np.mean(alarms) < 0.135


@pytest.mark.parametrize("predicted", [None, 3], ids=["in every class", "in a class never seen"])
@pytest.mark.parametrize("size", [100, 6000])
def test_a_fifth_of_strange_images_is_caught(predicted, size):
    rng = np.random.default_rng(0)
    (reference, old), (batch, new) = draw(rng, 170, [1, 1, 1]), draw(rng, size, [1, 1, 1])
    batch[: size // 5] += 10
    new[: size // 5] = new[: size // 5] if predicted is None else predicted
    result = drift.unfamiliarity(reference, old, batch, new)
    assert result.p_value < 0.02 and 0.05 < result.effect_size < 0.35


def test_the_class_mix_of_two_classes_has_fishers_p_value():
    result = drift.class_mix(np.repeat([0, 5], [30, 20]), np.repeat([0, 5], [20, 30]))
    assert result.p_value == pytest.approx(stats.fisher_exact([[30, 20], [20, 30]]).pvalue, abs=0.01)
    assert result.effect_size == pytest.approx(0.2)


def test_a_class_with_one_reference_image_hides_no_strange_batch():
    reference, old = draw(np.random.default_rng(0), 300, [1, 1, 1])
    result = drift.unfamiliarity(np.append(reference, 0), np.append(old, 7), np.full(10, 100.0), np.full(10, 7))
    assert result.p_value < 0.001 and result.pooled == 1
