"""The error target and the coverage of each class, on predictions whose true rates are known."""

import math

import numpy as np
import pytest
import torch
from helpers import calibrate, decide
from hypothesis import given
from hypothesis import strategies as st

from rlle import InputError
from rlle.core.calibration import prevalence_of
from rlle.core.prediction import Prediction
from rlle.core.uncertainty import Uncertainty


def prediction_of(logits):
    novelty = torch.rand(len(logits), dtype=torch.float64)
    return Prediction(logits.double().log_softmax(1), Uncertainty(novelty, novelty, novelty), novelty)


def test_with_an_error_target_the_unsure_become_ambiguous_and_nothing_else_changes():
    logits = 3 * torch.randn(22_000, 4)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    calibration, new = calibrate(prediction_of(logits[:2000]), labels[:2000]), prediction_of(logits[2000:])
    plain, strict = (np.array(decide(new, calibration, coverage=0.7, max_error=e).verdicts) for e in (None, 0.05))
    wrong = (new.labels != labels[2000:]).numpy()
    assert 0.02 < wrong[strict == "ok"].mean() < 0.05 < wrong[plain == "ok"].mean()
    assert set(zip(plain[plain != strict], strict[plain != strict], strict=True)) == {("ok", "ambiguous")}
    with pytest.raises(InputError, match=r"takes 2302 calibration images that come out ok.* about 2\d\d\d labelled"):
        decide(new, calibration, coverage=0.7, max_error=0.001)


def test_each_class_is_covered_at_twenty_to_one():
    def drawn(common, rare):
        labels = torch.tensor([0] * common + [1] * rare)
        evidence = 2 * (2 * labels - 1 + torch.randn(len(labels))) - math.log(20)
        return prediction_of(torch.stack([torch.zeros(len(labels)), evidence], dim=1)), labels

    covered = {False: [], True: []}
    for _ in range(60):
        calibration, (new, labels) = calibrate(*drawn(780, 39)), drawn(200, 200)
        for per_class, found in covered.items():
            sets = decide(new, calibration, coverage=0.9, per_class=per_class).label_sets
            assert sets[range(400), new.labels].all()
            found.append(sets[range(400), labels].view(2, 200).double().mean(1).tolist())
    assert np.mean(covered[False], 0)[1] < 0.5
    common, rare = np.mean(covered[True], 0)
    assert common > 0.9 and rare == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("classes", [3, 40])
def test_the_calibration_knows_which_of_its_own_images_have_one_label(classes):
    logits = 6 * torch.randn(400, classes)
    outcomes = calibrate(prediction_of(logits), torch.multinomial(logits.softmax(1), 1)[:, 0]).outcomes
    probabilities = torch.zeros(400, classes).double().scatter(1, outcomes.classes, outcomes.log_probs.exp())
    for limits in (torch.rand(classes).double(), torch.tensor([math.inf] + [0.9] * (classes - 1)).double()):
        sets = (1 - probabilities <= limits).scatter(1, outcomes.classes[:, :1], True)
        assert torch.equal(outcomes.have_one_label(limits), sets.sum(1) == 1)


def test_a_rare_class_does_not_pass_as_a_common_one_and_even_classes_lose_nothing():
    def drawn(common, rare):
        labels = torch.tensor([0] * common + [1] * rare)
        evidence = 2.6 * (1.3 * (2 * labels - 1) + torch.randn(len(labels))) - math.log(20)
        return prediction_of(torch.stack([torch.zeros(len(labels)), evidence], dim=1)), labels

    old = drawn(400, 20)
    new, _ = drawn(0, 2000)

    def passing_as_common(counts):
        verdicts = decide(new, calibrate(*old, counts and prevalence_of(torch.tensor(counts)))).verdicts
        return ((np.array(verdicts) == "ok") & (new.labels == 0).numpy()).mean()

    assert passing_as_common([400, 20]) < 0.15 < 0.3 < passing_as_common(None) == passing_as_common([400, 300])


@given(
    st.integers(0, 50),
    *[
        st.lists(st.floats(*limits), min_size=2, max_size=2).map(sorted)
        for limits in ((0.01, 0.4), (0.5, 0.99), (0.01, 0.2))
    ],
    st.booleans(),
)
def test_no_stricter_flag_makes_an_image_ok(seed, false_alarms, coverages, errors, per_class):
    torch.manual_seed(seed)
    logits = 4 * torch.randn(1000, 3) + torch.tensor([2.0, 1.0, -3.0])
    labels = torch.multinomial((0.8 * logits).softmax(1), 1)[:, 0]
    calibration = calibrate(prediction_of(logits[:600]), labels[:600], prevalence_of(labels.bincount()))
    new = prediction_of(logits[600:])

    def ok(false_alarm, coverage, max_error):
        try:
            targets = {"false_alarm": false_alarm, "coverage": coverage, "max_error": max_error, "per_class": per_class}
            return np.array(decide(new, calibration, **targets).verdicts) == "ok"
        except InputError:
            return np.zeros(400, bool)

    loose = ok(false_alarms[0], coverages[0], errors[1])
    assert (loose <= ok(false_alarms[0], coverages[0], None)).all()
    assert (ok(false_alarms[1], coverages[0], errors[1]) <= loose).all()
    assert (ok(false_alarms[0], coverages[1], errors[1]) <= loose).all()
    assert (ok(false_alarms[0], coverages[0], errors[0]) <= loose).all()
