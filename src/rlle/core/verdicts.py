"""From a calibration and the user's targets to thresholds, and from those to label sets and verdicts."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from rlle.core.calibration import Calibration, LabelCalibration, conformal_quantile, images_for_coverage, temper
from rlle.core.kinds import Kind
from rlle.core.prediction import Prediction
from rlle.core.risk import images_for_error, lowest_safe_score
from rlle.errors import InputError
from rlle.settings import Targets

Verdict = Literal["ok", "ambiguous", "unknown"]

_RARE = 0.5  # A prevalence.


@dataclass(frozen=True)
class Decisions:
    """A prediction after calibration. Without one, only `log_probs` is there."""

    log_probs: Tensor  # [images, classes], tempered
    p_values: Tensor | None = None  # [images]
    label_sets: Tensor | None = None  # [images, classes], bool
    verdicts: list[Verdict] | None = None


@dataclass(frozen=True)
class Thresholds:
    calibration: Calibration
    false_alarm: float
    nonconformity: Tensor | None
    """A class is in the label set if 1 - p is at most this, [classes]. None without labels."""
    log_confidence: float = -math.inf
    """The least that an `ok` image must have."""

    def decide(self, prediction: Prediction) -> Decisions:
        """Calibrate a prediction, and give each image its verdict.

        Args:
            prediction: The model's output for some images.
        """
        log_probs = temper(prediction.log_probs, self.calibration.temperature)
        label_sets = None if self.nonconformity is None else label_sets_of(log_probs, self.nonconformity)
        decisions = Decisions(log_probs, self.calibration.p_values(prediction.novelty), label_sets)
        verdicts: list[Verdict] = [
            "unknown" if unknown else "ok" if ok else "ambiguous"
            for unknown, ok in zip(self.are_unknown(decisions).tolist(), self.are_ok(decisions).tolist(), strict=True)
        ]
        return replace(decisions, verdicts=verdicts)

    def are_unknown(self, decisions: Decisions) -> Tensor:
        """Mark the images that are `unknown`, [images].

        Args:
            decisions: Made with the same calibration. Their own verdicts play no part.
        """
        assert decisions.p_values is not None
        return decisions.p_values <= self.false_alarm

    def are_ok(self, decisions: Decisions) -> Tensor:
        """Mark the images that are `ok`, [images].

        Args:
            decisions: Made with the same calibration and coverage. Their own verdicts play no part.
        """
        ok = ~self.are_unknown(decisions) & (decisions.log_probs.amax(1) >= self.log_confidence)
        if decisions.label_sets is not None:
            ok &= decisions.label_sets.sum(1) == 1
        return ok


def label_sets_of(log_probs: Tensor, limits: Tensor) -> Tensor:
    """Mark the top class, and each class whose 1 - p is within its limit, [images, classes]."""
    return (-log_probs.expm1() <= limits).scatter(1, log_probs.argmax(1, keepdim=True), True)


def find_thresholds(calibration: Calibration, classes: int, targets: Targets) -> Thresholds:
    """Raising `false_alarm` or `coverage`, or lowering `max_error`, never makes an image `ok`."""
    if targets.max_error and not Kind.of(classes).tells_classes_apart:
        raise InputError(
            "--max-error bounds wrong labels, and a model of one class has none. To pass fewer images, raise "
            "--false-alarm."
        )
    labelled = calibration.labelled
    if calibration.outcomes is None and (targets.per_class or targets.max_error):
        lack = "is from an older rlle, which kept too little of it" if labelled else "had no labels"
        raise InputError(
            f"{'--max-error' if targets.max_error else '--per-class'} can't be met: this model's calibration "
            f"{lack}. Run `rlle calibrate` on labelled images that it never trained on."
        )
    limits = _label_set_limits(labelled, classes, targets) if labelled else None
    log_confidence = calibration.least_log_confidence
    if targets.max_error:
        log_confidence = max(log_confidence, _safe_log_confidence(calibration, limits, targets.max_error, targets))
    return Thresholds(calibration, targets.false_alarm, limits, log_confidence)


def _label_set_limits(labelled: LabelCalibration, classes: int, targets: Targets) -> Tensor:
    """Label sets are split conformal (Sadinle et al., 2019), with one quantile for all classes or one for each."""
    scores = labelled.nonconformity
    shared = conformal_quantile(scores, targets.coverage)
    limits = torch.full((classes,), shared, dtype=torch.float64)
    if labelled.outcomes is None:
        return limits
    labels = labelled.outcomes.labels
    if targets.per_class:
        own = [conformal_quantile(scores[labels == label], targets.coverage) for label in range(classes)]
        return limits.new_tensor(own)
    if labelled.prevalence is None or math.isinf(shared):
        return limits
    # The shared quantile hardly notices a rare class, whose probability the heads discount by its prevalence. So such
    # a class gets its own quantile, within the bounds of undoing that discount once and twice.
    for label in (labelled.prevalence < _RARE).nonzero()[:, 0].tolist():
        prevalence = float(labelled.prevalence[label])
        lowest, highest = (1 - (1 - shared) * prevalence**power for power in (1, 2))
        own_scores = scores[labels == label]
        worst = float(own_scores.max()) if len(own_scores) else lowest
        limits[label] = min(max(min(conformal_quantile(own_scores, targets.coverage), worst), lowest), highest)
    return limits


def _safe_log_confidence(calibration: Calibration, limits: Tensor | None, max_error: float, targets: Targets) -> float:
    outcomes = calibration.outcomes
    assert outcomes and limits is not None
    ok = calibration.are_ok(targets.false_alarm, limits)
    count = int(ok.sum())
    needed = images_for_error(max_error, targets.error_confidence)
    if count < needed:
        if limits.isinf().any() and len(ok) >= images_for_coverage(targets.coverage):
            advice = "A class with too few images is in every label set, so add more of those, or drop --per-class."
        else:
            enough = math.ceil(needed * len(ok) / count) if count else f"over {needed}"
            advice = f"Run `rlle calibrate` with about {enough} labelled images, or raise --max-error."
        raise InputError(
            f"--max-error {max_error:g} takes {needed} calibration images that come out ok, and {count} of the "
            f"model's {len(ok)} do. {advice}"
        )
    top = outcomes.log_probs[:, 0].numpy()
    return lowest_safe_score(top, ~outcomes.are_right.numpy(), max_error, targets.error_confidence, ok.numpy())
