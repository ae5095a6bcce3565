"""Heads that predict numbers, each with a Gaussian likelihood."""

import torch
from torch import Tensor, nn

from rlle.core.heads import Heads
from rlle.core.uncertainty import Uncertainty

_LEAST_VARIANCE = 1e-6


class GaussianHeads(nn.Module):
    """Maps features [batch, features] to [batch, heads, 2, targets]: each head's means, then its variances."""

    def __init__(
        self, features: int, targets: int = 1, count: int = 10, *, generator: torch.Generator | None = None
    ) -> None:
        super().__init__()
        self.linear = Heads(features, 2 * targets, count, generator=generator)

    def forward(self, features: Tensor) -> Tensor:
        mean, spread = self.linear(features).chunk(2, dim=2)
        return torch.stack([mean, nn.functional.softplus(spread) + _LEAST_VARIANCE], dim=2)


def decompose_variance(outputs: Tensor) -> Uncertainty:
    """Split the variance of the heads' mixture, for outputs [batch, heads, 2, targets].

    Aleatoric is the mean of their variances, and epistemic the variance of their means. Each is [batch, targets].
    """
    if outputs.ndim != 4 or outputs.shape[2] != 2:
        raise ValueError(f"Expected outputs of shape [batch, heads, 2, targets], got {list(outputs.shape)}.")
    mean, variance = (outputs.cpu() if outputs.is_mps else outputs).double().unbind(2)
    aleatoric, epistemic = variance.mean(1), mean.var(1, correction=0)
    return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)
