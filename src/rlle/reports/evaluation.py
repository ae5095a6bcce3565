"""The measurements in `evaluate`'s report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import get_args

import torch
from torch import Tensor

from rlle.core.calibration import Decisions, Verdict
from rlle.core.intervals import auroc_interval, bootstrap, mean_interval, share_interval
from rlle.core.metrics import (
    DETECTION_METRICS,
    area_under_risk_coverage,
    brier_scores,
    classification_metrics,
    detection_metrics,
    expected_calibration_error,
)
from rlle.core.prediction import Prediction
from rlle.data.corruptions import SEVERITIES
from rlle.data.items import Item
from rlle.reports.documents import Document

OWN_SCORES = ("novelty", "epistemic", "total")
_LABELLED_METRICS = ("accuracy", "nll", "ece", "brier", "aurc")
_SHIFT_METRICS = ("accuracy", "nll", "ece", "nll_raw", "ece_raw")


@dataclass(frozen=True)
class Judged:
    """A set of images, and all that was said of them."""

    source: str
    items: list[Item]
    prediction: Prediction
    decisions: Decisions
    labels: Tensor | None
    baselines: dict[str, Tensor]

    @property
    def scores(self) -> dict[str, Tensor]:
        """The OOD scores that reports compare."""
        return {name: self.prediction.scores[name] for name in OWN_SCORES} | self.baselines

    @property
    def confidence(self) -> Tensor:
        return self.decisions.log_probs.amax(1).exp()

    @property
    def correct(self) -> Tensor | None:
        return None if self.labels is None else self.prediction.labels == self.labels

    @property
    def unknown(self) -> Tensor | None:
        verdicts = self.decisions.verdicts
        return None if verdicts is None else torch.tensor([verdict == "unknown" for verdict in verdicts])

    @property
    def covered(self) -> Tensor | None:
        sets = self.decisions.label_sets
        return None if sets is None or self.labels is None else sets.gather(1, self.labels[:, None])[:, 0]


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


def in_distribution_section(known: Judged) -> Document:
    sets = known.decisions.label_sets
    return {
        "source": known.source,
        **classification_section(known.prediction.log_probs, known.decisions.log_probs, known.labels),
        "false_alarm_rate": _share(known.unknown),
        "coverage": _share(known.covered),
        "mean_set_size": None if sets is None else sets.sum(1).double().mean().item(),
        "verdicts": verdict_shares(known.decisions),
        "intervals": _intervals(known),
    }


def ood_section(known: Judged, strange: Judged) -> Document:
    return {**_set_facts(strange), "scores": _detection(known, strange)}


def ambiguous_section(ambiguous: Judged, known: Judged, ood: Mapping[str, Judged]) -> Document:
    """Ambiguous images are in-distribution: aleatoric uncertainty should rise on them, and the OOD scores not."""
    clear, unclear = (each.prediction.uncertainty.aleatoric for each in (known, ambiguous))
    return {
        **_set_facts(ambiguous),
        "aleatoric_auroc": detection_metrics(clear, unclear)["auroc"],
        "ood": {name: {"scores": _detection(ambiguous, strange)} for name, strange in ood.items()},
    }


def shift_cell(shifted: Judged) -> Document:
    figures = classification_section(shifted.prediction.log_probs, shifted.decisions.log_probs, shifted.labels)
    return {**{key: figures[key] for key in _SHIFT_METRICS}, "unknown": _share(shifted.unknown)}


def corruptions_section(source: str, count: int, clean: Document, cells: dict[str, dict[str, Document]]) -> Document:
    """Average `cells`, by corruption and then severity, over the corruptions. Severity 0 is the clean images."""

    def mean(group: list[Document]) -> Document:
        return {key: None if value is None else fmean(cell[key] for cell in group) for key, value in group[0].items()}

    severities = next(iter(cells.values()))
    by_severity = {severity: mean([row[severity] for row in cells.values()]) for severity in severities}
    return {
        "source": source,
        "n": count,
        "mean": mean(list(by_severity.values())),
        "by_severity": {"0": clean, **by_severity},
        "by_corruption": cells,
    }


def outline(
    ood: Sequence[str], baselines: Sequence[str], ambiguous: bool, corruptions: Sequence[str] | None
) -> Document:
    """Return the sections that `evaluate` will measure, with all their keys and no figures."""

    def blank(*keys: str) -> Document:
        return dict.fromkeys(keys)

    interval = blank("low", "high")
    facts = blank("source", "n") | {"verdicts": blank(*get_args(Verdict))}
    detection = blank(*DETECTION_METRICS) | {"intervals": {"auroc": interval}}
    scores = {"scores": dict.fromkeys((*OWN_SCORES, *baselines), detection)}
    rates = (*_LABELLED_METRICS, "false_alarm_rate", "coverage")
    known = facts | blank(*rates, "nll_raw", "ece_raw", "mean_set_size") | {"intervals": dict.fromkeys(rates, interval)}
    sections = {"in_distribution": known, "ood": dict.fromkeys(ood, facts | scores)}
    if ambiguous:
        sections["ambiguous"] = facts | blank("aleatoric_auroc") | {"ood": dict.fromkeys(ood, scores)}
    if corruptions:
        cell = blank(*_SHIFT_METRICS, "unknown")
        cells = {name: {str(severity): cell for severity in SEVERITIES} for name in corruptions}
        sections["corruptions"] = corruptions_section("", 0, cell, cells)
    return sections


def verdict_shares(decisions: Decisions) -> dict[str, float] | None:
    if decisions.verdicts is None:
        return None
    counts = Counter(decisions.verdicts)
    return {verdict: counts[verdict] / len(decisions.verdicts) for verdict in get_args(Verdict)}


def broken_promises(known: Document, targets: Document) -> list[str]:
    """Describe each rate whose whole interval lies on the wrong side of its target."""
    intervals, broken = known["intervals"], []
    if (alarms := intervals["false_alarm_rate"]) and alarms["low"] > targets["false_alarm"]:
        broken.append(
            f"{known['false_alarm_rate']:.1%} of {known['source']} is unknown, clearly above the false-alarm rate of "
            f"{100 * targets['false_alarm']:g}%. Set the threshold on more images like these with `rlle calibrate`."
        )
    if (coverage := intervals["coverage"]) and coverage["high"] < targets["coverage"]:
        broken.append(
            f"The label sets hold the true class for {known['coverage']:.1%} of {known['source']}, clearly below the "
            f"coverage of {100 * targets['coverage']:g}%. Run `rlle calibrate` on labelled images like these."
        )
    return broken


def _share(hits: Tensor | None) -> float | None:
    return None if hits is None else hits.double().mean().item()


def _set_facts(images: Judged) -> Document:
    return {"source": images.source, "n": len(images.items), "verdicts": verdict_shares(images.decisions)}


def _detection(known: Judged, strange: Judged) -> Document:
    return {
        name: {**detection_metrics(ours, theirs), "intervals": {"auroc": auroc_interval(ours, theirs)}}
        for (name, ours), theirs in zip(known.scores.items(), strange.scores.values(), strict=True)
    }


def _intervals(known: Judged) -> Document:
    correct, confidence, log_probs = known.correct, known.confidence, known.decisions.log_probs
    top = log_probs.amax(1)  # Confidences that round to 1 would tie.
    shares = {"accuracy": correct, "false_alarm_rate": known.unknown, "coverage": known.covered}
    intervals = {name: None if hits is None else share_interval(hits) for name, hits in shares.items()}
    if correct is None or known.labels is None:
        return dict.fromkeys(_LABELLED_METRICS) | intervals
    return intervals | {
        "nll": mean_interval(-log_probs.gather(1, known.labels[:, None])[:, 0]),
        "ece": bootstrap(lambda rows: expected_calibration_error(confidence[rows], correct[rows]), len(correct)),
        "brier": mean_interval(brier_scores(log_probs, known.labels)),
        "aurc": bootstrap(lambda rows: area_under_risk_coverage(top[rows], correct[rows]), len(correct)),
    }
