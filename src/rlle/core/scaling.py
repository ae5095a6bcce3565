"""Standard scores within each cluster of images, so that an image is judged against its own kind.

A small cluster's mean and variance lean towards those of all images, but no further than its own images allow. So a
few photos of one class borrow from the others, and ten steady pictures of a board borrow little from varied tiles.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# A cluster leans towards all images as if it had this many more of those.
_PRIOR_FOR_MEAN = 3
_PRIOR_FOR_VARIANCE = 10


@dataclass(frozen=True)
class Scaling:
    """The usual values of some columns, [clusters, columns]. The last row serves every cluster beyond."""

    mean: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, values: Tensor, clusters: Tensor, least_deviation: float) -> "Scaling":
        """Fit on `values` [images, columns], whose `clusters` are [images]."""
        return _leaning(_Moments.of(values, clusters), _Moments.of_all(values), least_deviation)

    def at(self, clusters: Tensor) -> "Scaling":
        """Return one row for each of the `clusters`."""
        rows = clusters.clamp_max(len(self.mean) - 1)
        return Scaling(self.mean[rows], self.deviation[rows])

    def scores(self, values: Tensor, clusters: Tensor) -> Tensor:
        own = self.at(clusters)
        return (values - own.mean) / own.deviation

    def to(self, dtype: torch.dtype) -> "Scaling":
        return Scaling(self.mean.to(dtype), self.deviation.to(dtype))


def scores_among_the_others(values: Tensor, clusters: Tensor, least_deviation: float) -> Tensor:
    """Scale each image by the others alone, so that it ranks like an image that the fit never saw."""
    if len(values) < 3:
        return Scaling.of(values, clusters, least_deviation).scores(values, clusters)
    own = _Moments.of(values, clusters).at(clusters).without(values)
    usual = _leaning(own, _Moments.of_all(values).without(values), least_deviation)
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


def _leaning(own: _Moments, overall: _Moments, least_deviation: float) -> Scaling:
    mean = (own.count * own.mean + _PRIOR_FOR_MEAN * overall.mean) / (own.count + _PRIOR_FOR_MEAN)
    variance = (own.squares + _PRIOR_FOR_VARIANCE * overall.variance) / (own.freedom + _PRIOR_FOR_VARIANCE)
    # By about this factor a sample's variance falls short one time in twenty.
    freedom = own.freedom.clamp_min(1)
    factor = (1.64 * (2 / freedom).sqrt() + 1.5 / freedom).exp()
    has_a_say = own.freedom >= 3
    variance = torch.where(has_a_say, variance.clamp(own.variance / factor, own.variance * factor), variance)
    standard_error = (variance / own.count.clamp_min(1)).sqrt()
    mean = torch.where(has_a_say, mean.clamp(own.mean - standard_error, own.mean + standard_error), mean)
    return Scaling(mean, variance.sqrt().clamp_min(least_deviation))
