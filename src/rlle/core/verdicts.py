"""From a calibration and the user's targets to thresholds, and from those to label sets and verdicts."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from rlle.core.calibration import Calibration, conformal_quantile, images_for_coverage, temper
from rlle.core.kinds import Kind
from rlle.core.prediction import Prediction
from rlle.core.risk import images_for_error, lowest_safe_score
from rlle.errors import InputError
from rlle.settings import Targets

Verdict = Literal["ok", "ambiguous", "unknown"]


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
        label_sets = None
        if self.nonconformity is not None:
            label_sets = (-log_probs.expm1() <= self.nonconformity).scatter(1, log_probs.argmax(1, keepdim=True), True)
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


def find_thresholds(calibration: Calibration, classes: int, targets: Targets) -> Thresholds:
    """Label sets are split conformal (Sadinle et al., 2019), with one quantile for all classes or one for each."""
    if targets.max_error and not Kind.of(classes).tells_classes_apart:
        raise InputError(
            "--max-error bounds wrong labels, and a model of one class has none. To pass fewer images, raise "
            "--false-alarm."
        )
    scores, outcomes = calibration.nonconformity, calibration.outcomes
    if scores is None or outcomes is None:
        if targets.per_class or targets.max_error:
            lack = "had no labels" if scores is None else "is from an older rlle, which kept too little of it"
            raise InputError(
                f"{'--max-error' if targets.max_error else '--per-class'} can't be met: this model's calibration "
                f"{lack}. Run `rlle calibrate` on labelled images that it never trained on."
            )
        shared = None if scores is None else _quantiles([scores], targets.coverage).expand(classes)
        return Thresholds(calibration, targets.false_alarm, shared, calibration.least_log_confidence)
    parts = [scores[outcomes.labels == label] for label in range(classes)] if targets.per_class else [scores]
    limits = _quantiles(parts, targets.coverage).expand(classes)
    thresholds = Thresholds(calibration, targets.false_alarm, limits, calibration.least_log_confidence)
    if targets.max_error is None:
        return thresholds

    ok = calibration.are_ok(targets.false_alarm, limits)
    if (count := int(ok.sum())) < (needed := images_for_error(targets.max_error, targets.error_confidence)):
        if targets.per_class and min(map(len, parts)) < images_for_coverage(targets.coverage):
            advice = "A class with too few images is in every label set, so add more of those, or drop --per-class."
        else:
            enough = math.ceil(needed * len(calibration) / count) if count else f"over {needed}"
            advice = f"Run `rlle calibrate` with about {enough} labelled images, or raise --max-error."
        raise InputError(
            f"--max-error {targets.max_error:g} takes {needed} calibration images that come out ok, and {count} of "
            f"the model's {len(calibration)} do. {advice}"
        )
    top, wrong = outcomes.log_probs[ok, 0].numpy(), (calibration.predicted != outcomes.labels)[ok].numpy()
    lowest = lowest_safe_score(top, wrong, targets.max_error, targets.error_confidence)
    return replace(thresholds, log_confidence=max(lowest, thresholds.log_confidence))


def _quantiles(parts: list[Tensor], coverage: float) -> Tensor:
    return torch.tensor([conformal_quantile(part, coverage) for part in parts], dtype=torch.float64)
