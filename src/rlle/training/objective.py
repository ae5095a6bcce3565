"""The loss of each method."""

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

    def __call__(self, heads: Heads, logits: Tensor, labels: Tensor) -> Tensor:
        """`logits` [batch, heads, classes] holds the labelled images first, then the repulsion images."""
        labelled, unlabelled = logits[: len(labels)], logits[len(labels) :]
        loss = torch.nn.functional.cross_entropy(labelled.flatten(0, 1), labels.repeat_interleave(heads.count))
        if self.method == "fs-rlle":
            outputs = unlabelled.softmax(2) if self.space == "probabilities" else unlabelled
            return loss + self.weight * repulsion(outputs.transpose(0, 1))
        if self.method == "rlle":
            return loss + self.weight * repulsion(torch.cat([heads.weight.flatten(1), heads.bias], dim=1))
        return loss


def check_finite(loss: Tensor, step: int, rates: str) -> None:
    if not loss.isfinite():
        raise RlleError(f"Training diverged: the loss is {loss.item()} by step {step}. Lower {rates}.")
