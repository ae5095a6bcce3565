import math

import pytest
import torch

from rlle.core.metrics import (
    area_under_risk_coverage,
    classification_metrics,
    detection_metrics,
    expected_calibration_error,
)


def test_the_two_error_rates_at_95_are_told_apart():
    metrics = detection_metrics(torch.arange(1.0, 101), torch.tensor([20.5] * 2 + [200.0] * 18))
    assert metrics["auroc"] == pytest.approx(0.92)
    assert metrics["id_flagged_at_95_ood_caught"] == pytest.approx(0.80)
    assert metrics["ood_missed_at_95_id_kept"] == pytest.approx(0.10)
    assert metrics["aupr_out"] == pytest.approx(0.9 + 0.1 * 20 / 100)
    assert metrics["aupr_in"] == pytest.approx((20 + sum(k / (k + 2) for k in range(21, 101))) / 100)


def test_large_scores_are_not_squashed_into_ties():
    assert detection_metrics(torch.tensor([98.0, 99]), torch.tensor([100.0, 101]))["auroc"] == 1


def test_a_constant_score_detects_nothing():
    metrics = detection_metrics(torch.zeros(10), torch.zeros(5))
    assert (metrics["auroc"], metrics["id_flagged_at_95_ood_caught"]) == (0.5, 1)


def test_full_confidence_falls_in_the_last_bin():
    error = expected_calibration_error(torch.tensor([0.95, 1.0]), torch.tensor([True, False]), bins=10)
    assert error == pytest.approx(0.475)


def test_classification_metrics_by_hand():
    probabilities = torch.tensor([[0.9, 0.1], [0.3, 0.7]], dtype=torch.float64)
    assert classification_metrics(probabilities.log(), torch.tensor([0, 0])) == pytest.approx(
        {
            "accuracy": 0.5,
            "nll": -(math.log(0.9) + math.log(0.3)) / 2,
            "ece": (0.1 + 0.7) / 2,
            "brier": (0.02 + 0.98) / 2,
            "aurc": (0 + 1 / 2) / 2,
        }
    )


def test_risk_coverage_keeps_the_most_confident_first_and_ignores_the_order_of_ties():
    confidence = torch.tensor([0.9, 0.5, 0.5])
    for correct in ([True, True, False], [True, False, True]):
        assert area_under_risk_coverage(confidence, torch.tensor(correct)) == pytest.approx((0 + 1 / 4 + 1 / 3) / 3)
