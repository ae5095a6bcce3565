"""Novelty scores that fuse the heads' disagreement with where an image's features lie. In standard scores
within the image's cluster:

    fused = 0.5 disagreement + boundary + 2 isolation + 2 max(0, distance - 2)
    guided = max(fused, 0.25 disagreement + 0.5 boundary + 2 resemblance + 2 max(0, distance - 2))
    trained = 2 doubt + margin + 0.25 boundary + 0.75 distance, or the like of guided where there are examples
    local = fused, or guided where there are examples, plus the term of `patch_novelty`

docs/method.md defines each part. The boundary part is fDBD (Liu and Qin, 2024).
Checkpoints name the definition that they were calibrated with, so a change here needs a new name.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlle.core.landmarks import Landmarks
from rlle.core.patch_novelty import LEAST_PATCH_DEVIATION, PatchEvidence
from rlle.core.scaling import Leaning, Scaling, scores_among_the_others
from rlle.core.uncertainty import Uncertainty

# The columns of the evidence. A model with examples of unknowns has one more: the resemblance to them.
PARTS = ("disagreement", "boundary", "isolation", "distance", "doubt", "margin")
# Distance tells far unknowns almost perfectly and near ones poorly, so it counts only beyond the usual.
USUAL_DISTANCE = 2.0
LEAST_EPISTEMIC = 1e-300

_UNKNOWN_VOTES = 3.0

# Products under inspection may differ a hundredfold in their spread. A classifier's classes hardly do, and there a
# class's own variance is mostly noise. Resemblance is not scaled by class, or the one that is like the examples, where
# it matters, would count it least.
_AMONG_PRODUCTS = Leaning(least_deviation=1e-6, own_columns=len(PARTS))
_AMONG_CLASSES = replace(_AMONG_PRODUCTS, images_for_variance=50, slack=4.0)
_OF_PATCHES = Leaning(LEAST_PATCH_DEVIATION)


@dataclass(frozen=True)
class Evidence:
    """What a fused novelty is made of. Each tensor has a row for each image."""

    parts: Tensor  # float64 [images, parts]
    clusters: Tensor
    patches: PatchEvidence | None = None
    """For a model with a bank of patches."""

    @property
    def leaning(self) -> Leaning:
        return _AMONG_PRODUCTS if self.patches else _AMONG_CLASSES

    def at(self, rows: Tensor) -> "Evidence":
        return Evidence(self.parts[rows], self.clusters[rows], self.patches and self.patches.at(rows))

    @classmethod
    def joined(cls, each: Sequence["Evidence"]) -> "Evidence":
        """Patches are added later."""
        return cls(torch.cat([one.parts for one in each]), torch.cat([one.clusters for one in each]))


@dataclass(frozen=True)
class Scales:
    """The usual values of the evidence, as the calibration images show them."""

    parts: Scaling
    patches: Scaling | None

    @classmethod
    def of(cls, evidence: Evidence) -> "Scales":
        parts = Scaling.of(evidence.parts, evidence.clusters, evidence.leaning)
        if evidence.patches is None:
            return cls(parts, None)
        return cls(parts, Scaling.of(evidence.patches.column, evidence.clusters, _OF_PATCHES))

    def to(self, dtype: torch.dtype) -> "Scales":
        return Scales(self.parts.to(dtype), self.patches and self.patches.to(dtype))

    def standardised(self, evidence: Evidence) -> Evidence:
        """Return the evidence in standard scores."""
        patches = evidence.patches
        if patches and self.patches:
            patches = replace(patches, strangeness=self.patches.scores(patches.column, evidence.clusters)[:, 0])
        return Evidence(self.parts.scores(evidence.parts, evidence.clusters), evidence.clusters, patches)


def _standardised_by_the_others(evidence: Evidence) -> Evidence:
    patches = evidence.patches
    if patches:
        scores = scores_among_the_others(patches.column, evidence.clusters, _OF_PATCHES)
        patches = replace(patches, strangeness=scores[:, 0])
    parts = scores_among_the_others(evidence.parts, evidence.clusters, evidence.leaning)
    return Evidence(parts, evidence.clusters, patches)


@dataclass(frozen=True)
class Fusion:
    """One definition of novelty. Its methods take evidence in standard scores, but for `fuse_held_out`."""

    sums: tuple[dict[str, float], ...]
    """Each weighs the parts' standard scores, and the highest is the novelty. Resemblance needs examples to count."""
    usual_distance: float | None = USUAL_DISTANCE
    """Only the distance beyond this standard score counts. With None, all of it does."""
    sees_patches: bool = False

    def parts(self, *, with_examples: bool) -> set[str]:
        return {name for each in self.sums for name in each if with_examples or "resemblance" not in each}

    def contributions(self, standard: Evidence) -> Tensor:
        """Return what each part adds to each sum, [images, sums, parts]."""
        scores = list(standard.parts.unbind(1))
        if self.usual_distance is not None:
            column = PARTS.index("distance")
            scores[column] = (scores[column] - self.usual_distance).clamp_min(0)
        names = names_of(standard.parts)
        weights = [[each.get(name, 0.0) for name in names] for each in self.sums if each.keys() <= set(names)]
        return torch.stack(scores, dim=1)[:, None] * standard.parts.new_tensor(weights)

    def fuse(self, standard: Evidence) -> Tensor:
        novelty = self.contributions(standard).sum(2).amax(1)
        if not self.sees_patches:
            return novelty
        assert standard.patches, "A local novelty needs the images' strangeness."
        return novelty + standard.patches.contribution()

    def fuse_held_out(self, evidence: Evidence) -> Tensor:
        """Score the calibration images themselves, each scaled by the others.

        None gets less than its exact copy would as a new image, so ties still count against an alarm.
        """
        as_a_copy = self.fuse(Scales.of(evidence).standardised(evidence))
        return torch.maximum(self.fuse(_standardised_by_the_others(evidence)), as_a_copy)


_FUSED = {"disagreement": 0.5, "boundary": 1.0, "isolation": 2.0, "distance": 2.0}
# The features of a network that was trained on the classes have collapsed to them, so its outputs say more.
_TRAINED = {"doubt": 2.0, "margin": 1.0, "boundary": 0.25, "distance": 0.75}
_LIKE_EXAMPLES = {"disagreement": 0.25, "boundary": 0.5, "resemblance": 2.0}
# Examples say nothing of other kinds of unknowns, so those keep the score that they had without any.
_GUIDED = (_FUSED, _LIKE_EXAMPLES | {"distance": 2.0})
FUSIONS = {
    "fused": Fusion((_FUSED,)),
    "guided": Fusion(_GUIDED),
    "trained": Fusion((_TRAINED, _LIKE_EXAMPLES | {"doubt": 1.0}), usual_distance=None),
    "local": Fusion(_GUIDED, sees_patches=True),
}


def names_of(parts: Tensor) -> list[str]:
    return [*PARTS, "resemblance"][: parts.shape[1]]


def geometry(features: Tensor, logits: Tensor, weight: Tensor, landmarks: Landmarks) -> dict[str, Tensor]:
    """Return the parts that the heads' uncertainty has no share in, each [images].

    Args:
        features: What the network's last layer reads, [images, features].
        logits: That layer's, [images, classes].
        weight: That layer's, [classes, features].
        landmarks: Of the training images' features.
    """
    support, classes = landmarks.support(features), len(weight)
    parts = {
        "boundary": -boundary_margin(logits, weight, (features - landmarks.centre).norm(dim=1)),
        "isolation": 1 - support[:, :classes].amax(1),
        "distance": 1 - landmarks.similarity(features),
        "margin": logits.mean(1) - logits.amax(1),
    }
    if landmarks.has_examples(classes):
        parts["resemblance"] = _UNKNOWN_VOTES * support[:, -1] - support[:, classes:-1].amax(1)
    return parts


def parts_of(uncertainty: Uncertainty, geometry: dict[str, Tensor]) -> Tensor:
    """Return the parts, [images, parts] in float64, each of which is higher for a more novel image."""
    epistemic = uncertainty.epistemic
    # Not a sum: the ONNX exporter takes so small a term for zero, and drops it.
    disagreement = epistemic.maximum(epistemic.new_tensor(LEAST_EPISTEMIC)).log()
    parts = geometry | {"disagreement": disagreement, "doubt": uncertainty.total}
    columns = [parts[name].to(epistemic.device) for name in (*PARTS, "resemblance") if name in parts]
    return torch.stack([column.double() for column in columns], dim=1)


def boundary_margin(logits: Tensor, weight: Tensor, radius: Tensor) -> Tensor:
    """Return fDBD's score [images]: the mean distance to the predicted class's boundaries, over `radius`.

    `logits` [images, classes] come from `weight` [classes, features]. `radius` is each image's distance from the
    training images' mean.
    """
    peak, top = logits.max(1)
    separations = torch.cdist(weight[top], weight)  # [images, classes]
    distances = torch.where(separations > 0, (peak[:, None] - logits) / separations, 0)
    return distances.sum(1) / max(1, len(weight) - 1) / radius.clamp_min(1e-12)
