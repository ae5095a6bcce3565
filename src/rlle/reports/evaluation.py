"""The measurements in `evaluate`'s report."""

from collections import Counter
from typing import get_args

import torch
from torch import Tensor

from rlle.core.calibration import Decisions, Verdict
from rlle.core.metrics import classification_metrics, detection_metrics
from rlle.core.prediction import Prediction
from rlle.reports.documents import Document

_OOD_SCORES = ("novelty", "epistemic", "total")
_LABELLED_METRICS = ("accuracy", "nll", "ece", "brier", "aurc")


def classification_section(raw: Tensor, tempered: Tensor, labels: Tensor | None) -> Document:
    """Measure log-probabilities [images, classes] after the temperature, and two figures before it too."""
    if labels is None:
        return {"n": len(raw), **dict.fromkeys((*_LABELLED_METRICS, "nll_raw", "ece_raw"))}
    before = classification_metrics(raw, labels)
    return {
        "n": len(raw),
        **classification_metrics(tempered, labels),
        "nll_raw": before["nll"],
        "ece_raw": before["ece"],
    }


def in_distribution_section(prediction: Prediction, decisions: Decisions, labels: Tensor | None) -> Document:
    sets, verdicts = decisions.label_sets, _verdict_shares(decisions)
    covered = None if sets is None or labels is None else sets[torch.arange(len(labels)), labels]
    return {
        **classification_section(prediction.log_probs, decisions.log_probs, labels),
        "false_alarm_rate": verdicts and verdicts["unknown"],
        "coverage": None if covered is None else covered.double().mean().item(),
        "mean_set_size": None if sets is None else sets.sum(1).double().mean().item(),
        "verdicts": verdicts,
    }


def ood_section(known: Prediction, strange: Prediction, decisions: Decisions) -> Document:
    return {
        "n": len(strange),
        "verdicts": _verdict_shares(decisions),
        "scores": {name: detection_metrics(known.scores[name], strange.scores[name]) for name in _OOD_SCORES},
    }


def _verdict_shares(decisions: Decisions) -> dict[str, float] | None:
    if decisions.verdicts is None:
        return None
    counts = Counter(decisions.verdicts)
    return {verdict: counts[verdict] / len(decisions.verdicts) for verdict in get_args(Verdict)}
