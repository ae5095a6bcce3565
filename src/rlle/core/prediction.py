"""What the heads say about a set of images, before calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlle.core.clusters import Clusters
from rlle.core.heads import Heads
from rlle.core.kinds import Kind
from rlle.core.landmarks import Landmarks
from rlle.core.novelty import FUSIONS, Evidence, Scales, geometry, parts_of
from rlle.core.patch_bank import PatchBank
from rlle.core.patch_novelty import PatchEvidence
from rlle.core.uncertainty import Uncertainty, log_probabilities, mix
from rlle.errors import InputError
from rlle.settings import Novelty

_VALUES_AT_ONCE = 1 << 20


def plain_novelty(heads: int) -> Novelty:
    """Name the novelty score that needs no training images. A single head can't disagree with anything."""
    return "epistemic" if heads > 1 else "total"


def check_novelty(novelty: Novelty, heads: int, kind: Kind) -> None:
    """Refuse a `novelty` that would be the same for all images, for this `kind` of model with this many `heads`."""
    if novelty in ("epistemic", "total", "trained") and not kind.tells_classes_apart:
        raise InputError(f"--novelty {novelty} needs several classes to be unsure about. Use local or fused.")
    if novelty == "epistemic" and heads == 1:
        raise InputError(
            "--novelty epistemic needs several heads: one has nothing to disagree with. Use fused or total."
        )


@dataclass(frozen=True)
class Prediction:
    """Float64 tensors on the CPU, at temperature 1."""

    log_probs: Tensor  # [images, classes]
    uncertainty: Uncertainty
    novelty: Tensor  # [images]
    evidence: Evidence | None = None  # For a model with landmarks.

    def __len__(self) -> int:
        return len(self.novelty)

    @property
    def tells_classes_apart(self) -> bool:
        return Kind.of(self.log_probs.shape[1]).tells_classes_apart

    @property
    def labels(self) -> Tensor:
        return self.log_probs.argmax(1)

    @property
    def scores(self) -> dict[str, Tensor]:
        """Every per-image score by name; higher means more novel."""
        return {"novelty": self.novelty, **self.uncertainty._asdict()}

    @classmethod
    def joined(cls, parts: Sequence["Prediction"]) -> "Prediction":
        evidence = [part.evidence for part in parts if part.evidence]
        return cls(
            torch.cat([part.log_probs for part in parts]),
            Uncertainty(*map(torch.cat, zip(*(part.uncertainty for part in parts), strict=True))),
            torch.cat([part.novelty for part in parts]),
            Evidence.joined(evidence) if evidence else None,
        )

    def at(self, rows: Tensor) -> "Prediction":
        uncertainty = Uncertainty(*(values[rows] for values in self.uncertainty))
        return Prediction(
            self.log_probs[rows], uncertainty, self.novelty[rows], self.evidence and self.evidence.at(rows)
        )

    def with_patches(self, bank: PatchBank, strangeness: Tensor) -> "Prediction":
        """Add the images' `strangeness` [images, sections] to the `bank`. It reaches the novelty through `by`."""
        assert self.evidence
        return replace(self, evidence=replace(self.evidence, patches=PatchEvidence.of(bank, strangeness, self.labels)))

    def by(self, novelty: Novelty, scales: Scales | None = None) -> "Prediction":
        """Take this definition of novelty. Without `scales`, each image is scaled by the others."""
        fusion = FUSIONS.get(novelty)
        if fusion is None:
            return replace(self, novelty=getattr(self.uncertainty, novelty))
        assert self.evidence
        if scales is None:
            return replace(self, novelty=fusion.fuse_held_out(self.evidence))
        return replace(self, novelty=fusion.fuse(scales.standardised(self.evidence)))


class Predictor:
    """Maps features [images, features] to a prediction. The heads must not change while this is in use.

    The prediction is the mean of the heads' probabilities. With `keeps_layer` it comes from the network's own last
    layer instead. Without `scales`, a fused novelty is scaled by the images at hand, each by the others: that is how
    calibration images are scored. With a `bank`, it also takes the images' strangeness [images, sections].
    """

    def __init__(
        self,
        heads: Heads,
        *,
        novelty: Novelty,
        keeps_layer: bool = False,
        landmarks: Landmarks | None = None,
        clusters: Clusters | None = None,
        scales: Scales | None = None,
        bank: PatchBank | None = None,
    ) -> None:
        device = heads.weight.device
        layer_weight = heads.network_layer()[0]
        self._heads = heads
        self._novelty = novelty
        self._keeps_layer = keeps_layer
        self._landmarks = landmarks and landmarks.to(device)
        self._clusters = clusters and clusters.to(device)
        self._scales = scales
        self._bank = bank
        self._layer_weight = layer_weight - layer_weight.mean(0)  # What all classes share would cost digits.

    @torch.no_grad()
    def __call__(self, features: Tensor, strangeness: Tensor | None = None) -> Prediction:
        heads = self._heads
        chunks = features.split(max(1, _VALUES_AT_ONCE // max(heads.count * heads.classes, heads.features)))
        on_device = (chunk.to(heads.weight.device) for chunk in chunks)
        measured = ([values.cpu() for values in self._measure(chunk)] for chunk in on_device)
        return self._assemble(strangeness, *map(torch.cat, zip(*measured, strict=True)))

    def at_once(self, features: Tensor, strangeness: Tensor | None = None) -> Prediction:
        """The same without chunks or devices, so that it can be traced."""
        return self._assemble(strangeness, *self._measure(features))

    def _measure(self, features: Tensor) -> list[Tensor]:
        heads = self._heads
        logits = heads(features)
        own_logits = heads.network_logits(features, logits)
        log_mixture, uncertainty = mix(logits)
        log_probs = log_probabilities(own_logits) if self._keeps_layer else log_mixture
        if not self._landmarks:
            return [log_probs, *uncertainty]
        own_features = heads.network_features(features)
        parts = parts_of(uncertainty, geometry(own_features, own_logits, self._layer_weight, self._landmarks))
        return [log_probs, *uncertainty, parts, self._clusters_of(own_features, log_probs.argmax(1))]

    def _clusters_of(self, features: Tensor, labels: Tensor) -> Tensor:
        if self._keeps_layer:  # Its doubt is what tells its unknowns, and means the same in every class.
            return torch.zeros_like(labels)
        if self._clusters is None:
            return labels
        return self._clusters.assign(features, labels.to(features.device), self._heads.classes)

    def _assemble(
        self,
        strangeness: Tensor | None,
        log_probs: Tensor,
        total: Tensor,
        aleatoric: Tensor,
        epistemic: Tensor,
        *parts_and_clusters: Tensor,
    ) -> Prediction:
        evidence = Evidence(parts_and_clusters[0], parts_and_clusters[1]) if parts_and_clusters else None
        prediction = Prediction(log_probs, Uncertainty(total, aleatoric, epistemic), total, evidence)
        if self._bank and strangeness is not None:
            prediction = prediction.with_patches(self._bank, strangeness)
        return prediction.by(self._novelty, self._scales)
