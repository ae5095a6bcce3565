"""Standard scores within each cluster of images, so that an image is judged against its own kind.

A small cluster's mean and variance lean towards those of all images, but no further than its own images allow. So a
few photos of one class borrow from the others, and ten steady pictures of a board borrow little from varied tiles.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_IMAGES_FOR_MEAN = 3
_LEAST_RELATIVE_DEVIATION = 1e-4  # Below that, an export's rounding to float32 would count as novelty.


@dataclass(frozen=True)
class Leaning:
    """How a cluster borrows from all images. Its mean counts as if it had three more of those."""

    least_deviation: float
    images_for_variance: int = 10
    slack: float = 1.0
    """Its variance may be this many times further from its own images' than chance explains."""
    own_columns: int | None = None
    """Any further columns mean the same in every cluster."""


@dataclass(frozen=True)
class Scaling:
    """The usual values of some columns, [clusters, columns]. The last row serves every cluster beyond."""

    mean: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, values: Tensor, clusters: Tensor, leaning: Leaning) -> "Scaling":
        """Fit on `values` [images, columns], whose `clusters` are [images]."""
        return _usual(_Moments.of(values, clusters), _Moments.of_all(values), leaning)

    def at(self, clusters: Tensor) -> "Scaling":
        """Return one row for each of the `clusters`."""
        rows = clusters.clamp_max(len(self.mean) - 1)
        return Scaling(self.mean[rows], self.deviation[rows])

    def scores(self, values: Tensor, clusters: Tensor) -> Tensor:
        own = self.at(clusters)
        return (values - own.mean) / own.deviation

    def to(self, dtype: torch.dtype) -> "Scaling":
        return Scaling(self.mean.to(dtype), self.deviation.to(dtype))


def scores_among_the_others(values: Tensor, clusters: Tensor, leaning: Leaning) -> Tensor:
    """Scale each image by the others alone, so that it ranks like an image that the fit never saw."""
    if len(values) < 3:
        return Scaling.of(values, clusters, leaning).scores(values, clusters)
    own = _Moments.of(values, clusters).at(clusters).without(values)
    usual = _usual(own, _Moments.of_all(values).without(values), leaning)
    return (values - usual.mean) / usual.deviation


@dataclass(frozen=True)
class _Moments:
    count: Tensor  # [sets, 1]
    mean: Tensor  # [sets, columns]
    squares: Tensor  # [sets, columns]: the sum of the squared offsets from the mean

    @classmethod
    def of(cls, values: Tensor, clusters: Tensor) -> "_Moments":
        """There is one set for each cluster, and an empty one after them."""
        count = torch.bincount(clusters, minlength=int(clusters.max()) + 2).to(values)[:, None]
        zeros = values.new_zeros(len(count), values.shape[1])
        mean = zeros.index_add(0, clusters, values) / count.clamp_min(1)
        return cls(count, mean, zeros.index_add(0, clusters, (values - mean[clusters]).square()))

    @classmethod
    def of_all(cls, values: Tensor) -> "_Moments":
        return cls.of(values, torch.zeros(len(values), dtype=torch.long)).at(torch.tensor([0]))

    @property
    def freedom(self) -> Tensor:
        return (self.count - 1).clamp_min(0)

    @property
    def variance(self) -> Tensor:
        return self.squares / self.freedom.clamp_min(1)

    def at(self, rows: Tensor) -> "_Moments":
        return _Moments(self.count[rows], self.mean[rows], self.squares[rows])

    def without(self, values: Tensor) -> "_Moments":
        """Take one image out of each set."""
        offsets = values - self.mean
        others = self.freedom.clamp_min(1)
        squares = (self.squares - offsets.square() * self.count / others).clamp_min(0)
        return _Moments(self.freedom, self.mean - offsets / others, squares)


def _usual(own: _Moments, overall: _Moments, leaning: Leaning) -> Scaling:
    mean = (own.count * own.mean + _IMAGES_FOR_MEAN * overall.mean) / (own.count + _IMAGES_FOR_MEAN)
    borrowed = leaning.images_for_variance
    variance = (own.squares + borrowed * overall.variance) / (own.freedom + borrowed)
    # By about this factor a sample's variance falls short one time in twenty.
    freedom = own.freedom.clamp_min(1)
    chance = (1.64 * (2 / freedom).sqrt() + 1.5 / freedom).exp()
    factor = leaning.slack * chance
    has_a_say = own.freedom >= 3
    variance = torch.where(has_a_say, variance.clamp(own.variance / factor, own.variance * factor), variance)
    standard_error = (variance / own.count.clamp_min(1)).sqrt()
    mean = torch.where(has_a_say, mean.clamp(own.mean - standard_error, own.mean + standard_error), mean)
    if leaning.own_columns is not None:
        shared = slice(leaning.own_columns, None)
        mean[:, shared] = overall.mean[:, shared]
        variance[:, shared] = overall.variance[:, shared]
    least = (_LEAST_RELATIVE_DEVIATION * mean.abs()).clamp_min(leaning.least_deviation)
    return Scaling(mean, variance.sqrt().maximum(least))
