"""The temperature and the p-values, from predictions on images that the predicting model never trained on."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import torch
from torch import Tensor

from rlle.core.novelty import FUSIONS, PARTS, Evidence, Scales
from rlle.core.prediction import Prediction
from rlle.core.uncertainty import log_probabilities
from rlle.settings import Novelty

_FOLDS = 5
_KEPT_CLASSES = 16
# Below this, a label is more likely wrong than right.
_LEAST_CONFIDENCE = 0.5
# A prior on log temperature. Without it, a few images that are all classified right drive it to zero.
_LOG_TEMPERATURE_DEVIATION = 0.5


@dataclass(frozen=True)
class Outcomes:
    """The labelled calibration images' labels, and their most probable classes at out-of-fold temperatures."""

    labels: Tensor  # [images]
    log_probs: Tensor  # [images, kept classes], falling
    classes: Tensor  # [images, kept classes]
    p_values: Tensor | None = None  # [images], where other images set the threshold

    @property
    def are_right(self) -> Tensor:
        return self.classes[:, 0] == self.labels

    def have_one_label(self, limits: Tensor) -> Tensor:
        """Mark the images whose label set is the top class alone, for these limits on 1 - p, [classes]."""
        in_every_set = limits >= 1
        rivals = (-self.log_probs.expm1() <= limits[self.classes])[:, 1:].any(1)
        return ~rivals & (in_every_set.sum() == in_every_set[self.classes[:, 0]])


@dataclass(frozen=True)
class LabelCalibration:
    """What label sets are made from."""

    nonconformity: Tensor
    """For each labelled image, one minus its true class's probability at an out-of-fold temperature."""
    outcomes: Outcomes | None
    """None in formats 1 and 2."""
    prevalence: Tensor | None = None
    """Each class's number of training images over a typical image's class's, [classes]. None before format 5."""

    @classmethod
    def of(cls, tempered: Tensor, labels: Tensor, prevalence: Tensor | None = None) -> "LabelCalibration":
        """`tempered` holds the images' log-probabilities at out-of-fold temperatures, [images, classes]."""
        log_probs, classes = (each[:, :_KEPT_CLASSES].clone() for each in tempered.sort(descending=True, stable=True))
        return cls(-tempered.gather(1, labels[:, None])[:, 0].expm1(), Outcomes(labels, log_probs, classes), prevalence)

    def with_p_values(self, p_values: Tensor) -> "LabelCalibration":
        return replace(self, outcomes=self.outcomes and replace(self.outcomes, p_values=p_values))


@dataclass(frozen=True)
class Calibration:
    """What is kept of the images that set the threshold, and of the labelled ones. Usually they are the same."""

    scores: dict[str, Tensor]
    """Novelty and the three uncertainties."""
    predicted: Tensor
    evidence: Evidence | None = None
    temperature: float = 1.0
    labelled: LabelCalibration | None = None
    least_confidence: float = _LEAST_CONFIDENCE
    """That of an `ok` image. Calibrations from before format 5 have no such bar."""
    pooled_scales: Scales | None = None
    """Before format 5, all clusters shared their usual values."""

    @classmethod
    def of(cls, prediction: Prediction) -> "Calibration":
        """Keep what p-values need of the predictions on held-out images."""
        return cls(prediction.scores, prediction.labels, prediction.evidence)

    def __len__(self) -> int:
        return len(self.predicted)

    @property
    def outcomes(self) -> Outcomes | None:
        return self.labelled.outcomes if self.labelled else None

    def has_measured(self, part: str) -> bool:
        return self.evidence is not None and bool(self.evidence.parts[:, PARTS.index(part)].any())

    @cached_property
    def scales(self) -> Scales | None:
        return self.pooled_scales or (Scales.of(self.evidence) if self.evidence else None)

    def by(self, novelty: Novelty) -> "Calibration":
        """Return the same images' calibration for another definition of novelty."""
        if novelty not in FUSIONS:
            return replace(self, scores=self.scores | {"novelty": self.scores[novelty]})
        assert self.evidence is not None
        return replace(self, scores=self.scores | {"novelty": FUSIONS[novelty].fuse_held_out(self.evidence)})

    @cached_property
    def _sorted_novelty(self) -> Tensor:
        return self.scores["novelty"].sort().values

    def p_values(self, novelty: Tensor) -> Tensor:
        """Return conformal p-values (Bates et al., 2023): (1 + calibration images at least as novel) / (1 + all)."""
        at_least_as_novel = len(self) - torch.searchsorted(self._sorted_novelty, novelty)
        return (1 + at_least_as_novel).double() / (1 + len(self))

    @property
    def labelled_p_values(self) -> Tensor:
        """Those of the labelled images."""
        apart = self.outcomes.p_values if self.outcomes else None
        return self.p_values(self.scores["novelty"]) if apart is None else apart

    def novelty_threshold(self, false_alarm: float) -> float:
        """Return the novelty above which an image is unknown; infinite if the rate can't be reached."""
        return conformal_quantile(self._sorted_novelty, 1 - _exact(false_alarm))

    @property
    def least_log_confidence(self) -> float:
        return math.log(self.least_confidence) if self.least_confidence else -math.inf

    def are_ok(self, false_alarm: float, limits: Tensor | None) -> Tensor:
        """Mark the labelled images that come out `ok`, for these `limits` on 1 - p. Without outcomes, the known."""
        ok = self.labelled_p_values > false_alarm
        if self.outcomes is None or limits is None:
            return ok
        return ok & self.outcomes.have_one_label(limits) & (self.outcomes.log_probs[:, 0] >= self.least_log_confidence)


def prevalence_of(counts: Tensor) -> Tensor:
    """Divide the classes' `counts` by that of a typical image's class."""
    return counts.double() * counts.sum() / counts.square().sum()


def temper(log_probs: Tensor, temperature: float) -> Tensor:
    return log_probabilities(log_probs / temperature)


def fit_temperature(log_probs: Tensor, labels: Tensor) -> float:
    """Temperature scaling (Guo et al., 2017): minimise the NLL of softmax(log p / T), with a weak prior near T = 1."""
    from scipy.optimize import minimize_scalar  # Slow to import, and scoring never needs it.

    def loss(log_temperature: float) -> float:
        nll = torch.nn.functional.cross_entropy(log_probs / math.exp(log_temperature), labels, reduction="sum")
        return nll.item() + 0.5 * (log_temperature / _LOG_TEMPERATURE_DEVIATION) ** 2

    return math.exp(minimize_scalar(loss, bounds=(-4, 4), method="bounded").x)


def out_of_fold_log_probs(log_probs: Tensor, labels: Tensor, groups: Tensor | None = None) -> Tensor:
    """Temper each image with a temperature that was fitted on the images of other groups."""
    folds = (torch.arange(len(labels)) if groups is None else groups.unique(return_inverse=True)[1]) % _FOLDS
    tempered = torch.empty_like(log_probs)
    for fold in folds.unique():
        inside = folds == fold
        tempered[inside] = temper(log_probs[inside], fit_temperature(log_probs[~inside], labels[~inside]))
    return tempered


def images_for_false_alarm(rate: float) -> int:
    """Return how many calibration images it takes before any p-value can be as low as `rate`."""
    return math.ceil(1 / _exact(rate)) - 1


def least_false_alarm(images: int) -> float:
    """Return a round rate that this many calibration images can give."""
    return math.ceil(1000 / (images + 1)) / 1000


def images_for_coverage(coverage: float) -> int:
    """Return how many calibration images it takes before a label set can leave a class out."""
    return math.ceil(1 / (1 - _exact(coverage))) - 1


def _exact(share: float | Fraction) -> Fraction:
    # As written, not as stored: in floats, 100 * 0.55 rounds up to 56.
    return Fraction(str(share))


def conformal_quantile(values: Tensor, level: float | Fraction) -> float:
    """Return the value that a new one stays within with probability `level`; infinite if there are too few."""
    rank = math.ceil((len(values) + 1) * _exact(level))
    return float(values.kthvalue(rank).values) if rank <= len(values) else math.inf
