"""The loss of each method."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlle.config import Method, RepulsionSpace
from rlle.core.heads import Heads
from rlle.core.repulsion import repulsion
from rlle.errors import RlleError


@dataclass(frozen=True)
class Objective:
    """mean_i [ CE(f_i(x), y) + weight * log sum_j k(u_i, stopgrad(u_j)) ], where the method says what u is."""

    method: Method
    weight: float
    space: RepulsionSpace = "probabilities"

    def __call__(self, heads: Heads, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss for logits [batch, heads, classes]: of the training images, then the repulsion images.

        `targets` are the training images' class indices [images], or probabilities [images, classes].
        """
        labelled, unlabelled = logits[: len(targets)], logits[len(targets) :]
        loss = torch.nn.functional.cross_entropy(labelled.flatten(0, 1), targets.repeat_interleave(heads.count, dim=0))
        if self.method == "fs-rlle":
            outputs = unlabelled.softmax(2) if self.space == "probabilities" else unlabelled
            return loss + self.weight * repulsion(outputs.transpose(0, 1))
        if self.method == "rlle":
            return loss + self.weight * repulsion(torch.cat([heads.weight.flatten(1), heads.bias], dim=1))
        return loss


class DivergenceCheck:
    """Stops a run whose loss is no longer a number, or has grown far beyond the first one."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._limit: float | None = None

    def __call__(self, loss: Tensor, step: int) -> None:
        """Waits for the device, so call it only now and then."""
        value = loss.item()
        self._limit = self._limit or 10 * abs(value) + 100
        if not math.isfinite(value) or value > self._limit:
            raise RlleError(f"Training diverged: the loss is {value:.3g} at step {step}. {self._advice}")
