"""An ensemble of linear heads, held as one tensor, for classification or for Gaussian regression."""

import math

import torch
from torch import Tensor, nn

_LEAST_VARIANCE = 1e-6


class Heads(nn.Module):
    """`count` linear classifiers on the same features, evaluated by one matrix product.

    Each starts like an `nn.Linear`, from its own random draw: identical heads would never separate.

    Args:
        features: How many features an image has.
        classes: How many outputs each head has.
        count: How many heads there are.
        generator: Draws the first weights. By default, PyTorch's global one does.
    """

    def __init__(
        self, features: int, classes: int, count: int = 10, *, generator: torch.Generator | None = None
    ) -> None:
        super().__init__()
        bound = 1 / math.sqrt(features)
        weight = torch.empty(count, classes, features).uniform_(-bound, bound, generator=generator)
        bias = torch.empty(count, classes).uniform_(-bound, bound, generator=generator)
        self.weight = nn.Parameter(weight)  # [heads, classes, features]
        self.bias = nn.Parameter(bias)  # [heads, classes]

    @property
    def count(self) -> int:
        return self.weight.shape[0]

    @property
    def classes(self) -> int:
        return self.weight.shape[1]

    @property
    def features(self) -> int:
        return self.weight.shape[2]

    def forward(self, features: Tensor) -> Tensor:
        """Map features [batch, features] to logits [batch, heads, classes]."""
        logits = nn.functional.linear(self.inputs_of(features), self.weight.flatten(0, 1), self.bias.flatten())
        return torch.unflatten(logits, -1, (self.count, self.classes))

    def mean_layer(self) -> tuple[Tensor, Tensor]:
        """Return the weight [classes, features] and bias of the one layer that gives the heads' mean logits."""
        return self.weight.detach().mean(0), self.bias.detach().mean(0)

    # The rest differ only where the heads sit on a branch, beside the network's own last layer.

    def inputs_of(self, features: Tensor) -> Tensor:
        """Return what the heads read of a backbone's `features`."""
        return features

    def network_features(self, features: Tensor) -> Tensor:
        """Return what the network's last layer reads of them."""
        return features

    def network_layer(self) -> tuple[Tensor, Tensor]:
        """Return that layer's weight [classes, features] and bias."""
        return self.mean_layer()

    def network_logits(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return its logits [batch, classes], given the `features` and the heads' `logits` on them."""
        return logits.mean(1)

    def with_weights(self, weight: Tensor, bias: Tensor) -> "Heads":
        """Return heads of the same kind that have this `weight` and this `bias`."""
        return heads_from(weight, bias)

    def extra_repr(self) -> str:
        return f"features={self.features}, classes={self.classes}, count={self.count}"


@torch.no_grad()
def centre_heads(heads: Heads, weight: Tensor, bias: Tensor) -> None:
    """Shift all heads alike, so that their mean is the layer `weight` [classes, features], `bias` [classes]."""
    heads.weight.add_(weight - heads.weight.mean(0))
    heads.bias.add_(bias - heads.bias.mean(0))


def heads_around(weight: Tensor, bias: Tensor, count: int, generator: torch.Generator | None = None) -> Heads:
    """Return different heads whose mean is the given layer."""
    classes, features = weight.shape
    heads = Heads(features, classes, count, generator=generator).to(weight.device)
    centre_heads(heads, weight, bias)
    return heads


def heads_from(weight: Tensor, bias: Tensor) -> Heads:
    """Wrap `weight` [heads, classes, features] and `bias` [heads, classes]."""
    count, classes, features = weight.shape
    with torch.device("meta"):
        heads = Heads(features, classes, count)
    heads.load_state_dict({"weight": weight.detach(), "bias": bias.detach()}, assign=True)
    return heads


class GaussianHeads(nn.Module):
    """Maps features [batch, features] to [batch, heads, 2, targets]: each head's means, then its variances.

    Args:
        features: How many features an input has.
        targets: How many values are regressed.
        count: How many heads there are.
        generator: Draws the first weights. By default, PyTorch's global one does.
    """

    def __init__(
        self, features: int, targets: int = 1, count: int = 10, *, generator: torch.Generator | None = None
    ) -> None:
        super().__init__()
        self.linear = Heads(features, 2 * targets, count, generator=generator)

    def forward(self, features: Tensor) -> Tensor:
        mean, spread = self.linear(features).chunk(2, dim=2)
        return torch.stack([mean, nn.functional.softplus(spread) + _LEAST_VARIANCE], dim=2)
