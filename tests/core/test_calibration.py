import math

import pytest
import torch
from helpers import calibrate, decide

from rlle.core.calibration import (
    Calibration,
    LabelCalibration,
    fit_temperature,
    images_for_coverage,
    images_for_false_alarm,
    out_of_fold_log_probs,
)
from rlle.core.prediction import Prediction
from rlle.core.uncertainty import Uncertainty


def prediction_of(log_probs, novelty):
    novelty = torch.as_tensor(novelty, dtype=torch.float64)
    return Prediction(log_probs.double(), Uncertainty(novelty, novelty, novelty), novelty)


def calibration_of(novelty, nonconformity=None):
    scores = {"novelty": torch.tensor(novelty, dtype=torch.float64)}
    labelled = None if nonconformity is None else LabelCalibration(nonconformity, None)
    return Calibration(scores, torch.zeros(len(novelty), dtype=torch.long), labelled=labelled, least_confidence=0)


def overconfident(count, temperature):
    logits = 2 * torch.randn(count, 5, dtype=torch.float64)
    return (temperature * logits).log_softmax(1), torch.multinomial(logits.softmax(1), 1)[:, 0]


def test_p_values_count_ties_as_at_least_as_novel():
    p_values = calibration_of([3, 1, 2, 2]).p_values(torch.tensor([0, 2, 2.5, 3, 4], dtype=torch.float64))
    assert p_values.tolist() == [5 / 5, 4 / 5, 2 / 5, 2 / 5, 1 / 5]


@pytest.mark.parametrize(("count", "rate"), [(19, 0.05), (99, 0.05), (99, 0.07), (150, 0.01), (18, 0.05)])
def test_the_threshold_flags_what_the_p_value_flags(count, rate):
    calibration, novelty = calibration_of(list(range(count))), torch.arange(-1, count + 1, 0.5).double()
    assert torch.equal(novelty > calibration.novelty_threshold(rate), calibration.p_values(novelty) <= rate)


def test_the_images_that_a_rate_needs():
    assert [images_for_false_alarm(rate) for rate in (0.05, 0.01, 0.03)] == [19, 99, 33]
    assert [images_for_coverage(share) for share in (0.95, 0.9)] == [19, 9]
    assert calibration_of(list(range(18))).novelty_threshold(0.05) == math.inf


def test_verdicts():
    # At a coverage of 0.95, the 19th of 19 scores sets the limit: a class needs a probability of 0.4.
    calibration = calibration_of(list(range(19)), torch.linspace(0, 0.6, 19).double())
    probabilities = torch.tensor([[0.9, 0.05, 0.05], [0.45, 0.45, 0.1], [0.35, 0.35, 0.3], [0.9, 0.05, 0.05]])
    prediction = prediction_of(probabilities.log(), [5, 5, 5, 99])
    decisions = decide(prediction, calibration, false_alarm=0.05, coverage=0.95)
    assert decisions.verdicts == ["ok", "ambiguous", "ok", "unknown"]
    assert decisions.label_sets.sum(1).tolist() == [1, 2, 1, 1]  # The top class is always in the set.
    unlabelled = decide(prediction, calibration_of(list(range(19))), false_alarm=0.05, coverage=0.95)
    assert (unlabelled.verdicts, unlabelled.label_sets) == (["ok", "ok", "ok", "unknown"], None)


def test_temperature_undoes_overconfidence():
    assert fit_temperature(*overconfident(5000, 2.5)) == pytest.approx(2.5, rel=0.05)


def test_temperature_stays_sane_when_every_image_is_right():
    assert 0.5 < fit_temperature(torch.tensor([[0.95, 0.05]] * 10).log(), torch.zeros(10, dtype=torch.long)) < 1


def test_an_images_own_label_has_no_say_in_its_temperature():
    log_probs, labels = overconfident(20, 3)
    changed = torch.cat([(labels[:1] + 1) % 5, labels[1:]])
    before, after = out_of_fold_log_probs(log_probs, labels), out_of_fold_log_probs(log_probs, changed)
    assert torch.equal(before[0], after[0])
    assert not torch.equal(before[1], after[1])


def test_false_alarm_rate_and_coverage_hold_over_many_splits():
    alarms, covered = [], []
    for _ in range(150):
        (held, held_labels), (new, labels) = overconfident(99, 2), overconfident(200, 2)
        calibration = calibrate(prediction_of(held, torch.rand(99)), held_labels)
        decisions = decide(prediction_of(new, torch.rand(200)), calibration, false_alarm=0.05, coverage=0.9)
        alarms.append(decisions.verdicts.count("unknown") / 200)
        covered.append(decisions.label_sets[range(200), labels].double().mean().item())
    assert sum(alarms) / 150 == pytest.approx(0.05, abs=0.007)
    assert sum(covered) / 150 == pytest.approx(0.9, abs=0.01)
