"""What the heads say about a set of images, before calibration."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlle.core.heads import Heads
from rlle.core.uncertainty import Uncertainty, decompose, log_mean, log_probabilities

# Checkpoints name the definition that they were calibrated with. Add new ones; never change one.
NOVELTY: dict[str, Callable[[Uncertainty], Tensor]] = {
    "epistemic": lambda uncertainty: uncertainty.epistemic,
    "total": lambda uncertainty: uncertainty.total,
}

_LOGITS_AT_ONCE = 1 << 22


def default_novelty(heads: int) -> str:
    """Name the novelty score for a new model. A single head can't disagree with anything."""
    return "epistemic" if heads > 1 else "total"


@dataclass(frozen=True)
class Prediction:
    """Float64 tensors on the CPU, at temperature 1."""

    log_probs: Tensor  # [images, classes]
    uncertainty: Uncertainty
    novelty: Tensor  # [images]

    def __len__(self) -> int:
        return len(self.novelty)

    @property
    def labels(self) -> Tensor:
        return self.log_probs.argmax(1)

    @property
    def scores(self) -> dict[str, Tensor]:
        """Every per-image score by name; higher is stranger."""
        return {"novelty": self.novelty, **self.uncertainty._asdict()}


@torch.no_grad()
def predict(heads: Heads, features: Tensor, *, novelty: str, keeps_layer: bool) -> Prediction:
    """Run `heads` on features [images, features].

    The prediction is the mean of the heads' probabilities. With `keeps_layer` it comes from the mean of
    their logits instead, which is the pretrained layer's output.
    """
    parts = []
    for chunk in features.split(max(1, _LOGITS_AT_ONCE // (heads.count * heads.classes))):
        logits = heads(chunk.to(heads.weight.device))  # [chunk, heads, classes]
        log_probs = log_probabilities(logits.mean(1)) if keeps_layer else log_mean(log_probabilities(logits))
        parts.append([values.cpu() for values in (log_probs, *decompose(logits))])
    log_probs, *entropies = (torch.cat(column) for column in zip(*parts, strict=True))
    uncertainty = Uncertainty(*entropies)
    return Prediction(log_probs, uncertainty, NOVELTY[novelty](uncertainty))
