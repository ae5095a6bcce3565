"""The kernel term that pushes heads apart."""

import math

import torch
from torch import Tensor

# Heads that coincide would give a bandwidth of zero.
_LEAST_BANDWIDTH = 1e-8


def repulsion(particles: Tensor) -> Tensor:
    """Return mean_i log sum_j exp(-|u_i - stopgrad(u_j)|^2 / h) for particles u of shape [heads, ...].

    The bandwidth h is the median squared distance over ln(heads + 1), and carries no gradient. Descending
    this term moves each particle away from the others, by the repulsive force of Steger et al.'s Eq. 1.
    Only the gradient means something: h follows the spread, so the value does not measure diversity.
    """
    count = len(particles)
    with torch.autocast(particles.device.type, enabled=False):
        flat = particles.reshape(count, -1).to(torch.promote_types(particles.dtype, torch.float32))
        distances = _squared_distances(flat)  # [heads, heads]
        # `median` takes the lower middle value, which for two heads is the zero diagonal.
        bandwidth = distances.detach().quantile(0.5) / math.log(count + 1)
        return torch.logsumexp(-distances / bandwidth.clamp_min(_LEAST_BANDWIDTH), dim=1).mean()


def _squared_distances(flat: Tensor) -> Tensor:
    # Inner products need no [heads, heads, size] tensor, and centring keeps them from cancelling.
    moving = flat - flat.detach().mean(0)
    fixed = moving.detach()
    norms = moving.square().sum(1)
    distances = norms[:, None] + norms.detach()[None, :] - 2 * moving @ fixed.T
    diagonal = torch.eye(len(flat), dtype=torch.bool, device=flat.device)
    return distances.clamp_min(0).masked_fill(diagonal, 0)
