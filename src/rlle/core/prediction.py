"""What the heads say about a set of images, before calibration."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlle.core.heads import Heads
from rlle.core.kinds import Kind
from rlle.core.landmarks import Landmarks
from rlle.core.novelty import FUSIONS, Scaling, evidence_of, geometry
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
    evidence: Tensor | None = None  # [images, parts], for a model with landmarks
    patches: PatchEvidence | None = None  # For a model with a bank of patches.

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
    def joined(cls, parts: Sequence["Prediction"], rows: Tensor) -> "Prediction":
        """Put the parts one after another, and return these `rows` of the whole."""

        def column(tensors: Iterable[Tensor]) -> Tensor:
            return torch.cat(list(tensors))[rows]

        evidence = [part.evidence for part in parts if part.evidence is not None]
        patches = [part.patches for part in parts if part.patches]
        return cls(
            column(part.log_probs for part in parts),
            Uncertainty(*map(column, zip(*(part.uncertainty for part in parts), strict=True))),
            column(part.novelty for part in parts),
            column(evidence) if evidence else None,
            PatchEvidence.joined(patches, rows) if patches else None,
        )

    def with_patches(self, bank: PatchBank, strangeness: Tensor) -> "Prediction":
        """Add the images' `strangeness` [images, sections] to the `bank`. It reaches the novelty through `by`."""
        return replace(self, patches=PatchEvidence.of(bank, strangeness, self.labels))

    def by(self, novelty: Novelty, scaling: Scaling | None = None) -> "Prediction":
        """Take this definition of novelty. Without a `scaling`, each image is scaled by the others."""
        if (fusion := FUSIONS.get(novelty)) is None:
            return replace(self, novelty=getattr(self.uncertainty, novelty))
        assert self.evidence is not None
        if scaling is None:
            return replace(self, novelty=fusion.fuse_held_out(self.evidence, self.patches))
        return replace(self, novelty=fusion.fuse(self.evidence, scaling, self.patches))


class Predictor:
    """Maps features [images, features] to a prediction. The heads must not change while this is in use.

    The prediction is the mean of the heads' probabilities. With `keeps_layer` it comes from the network's own last
    layer instead. Without a `scaling`, a fused novelty is scaled by the images at
    hand, each by the others: that is how calibration images are scored. With a `bank`, it also takes the images'
    strangeness [images, sections].
    """

    def __init__(
        self,
        heads: Heads,
        *,
        novelty: Novelty,
        keeps_layer: bool = False,
        landmarks: Landmarks | None = None,
        scaling: Scaling | None = None,
        bank: PatchBank | None = None,
    ) -> None:
        self._bank = bank
        self._heads, self._novelty, self._keeps_layer, self._scaling = heads, novelty, keeps_layer, scaling
        device, layer_weight = heads.weight.device, heads.network_layer()[0]
        self._landmarks = landmarks and landmarks.to(device)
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
        measured = [log_probabilities(own_logits) if self._keeps_layer else log_mixture, *uncertainty]
        if self._landmarks:
            placed = geometry(heads.network_features(features), own_logits, self._layer_weight, self._landmarks)
            measured.append(evidence_of(uncertainty, placed))
        return measured

    def _assemble(
        self,
        strangeness: Tensor | None,
        log_probs: Tensor,
        total: Tensor,
        aleatoric: Tensor,
        epistemic: Tensor,
        evidence: Tensor | None = None,
    ) -> Prediction:
        prediction = Prediction(log_probs, Uncertainty(total, aleatoric, epistemic), total, evidence)
        if self._bank and strangeness is not None:
            prediction = prediction.with_patches(self._bank, strangeness)
        return prediction.by(self._novelty, self._scaling)
