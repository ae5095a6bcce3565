"""95% confidence intervals over the test images, mostly by a percentile bootstrap.

Images of one group, such as the shots of one part, are not independent. So the intervals count groups.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypedDict

import numpy as np
import torch
from scipy.stats import beta, norm
from torch import Tensor

_TAIL = 0.025
_MOST_RESAMPLES, _FEWEST_RESAMPLES = 1000, 200
_DRAWS_IN_ALL = 10_000_000


# Each image's group as a number, [images]. None if every image stands alone.
Groups = Tensor | None


class Interval(TypedDict):
    low: float
    high: float


@dataclass(frozen=True)
class Share:
    """A share of images, such as the wrong ones among those that are ok."""

    hits: Tensor  # [images], bool; each is one of `among`
    among: Tensor  # [images], bool; at least one

    @classmethod
    def of(cls, hits: Tensor | None, among: Tensor | None = None) -> Self | None:
        """Return the share, or None if there is nothing to measure.

        Args:
            hits: The images that count towards it, [images].
            among: The images that it is a share of, [images]. By default, all.
        """
        if hits is None:
            return None
        among = torch.ones_like(hits) if among is None else among
        return cls(hits & among, among) if among.any() else None

    @property
    def value(self) -> float:
        return int(self.hits.sum()) / int(self.among.sum())


def groups_among(groups: Groups, rows: Tensor) -> Groups:
    return None if groups is None else groups[rows]


def independent_count(images: int, groups: Groups) -> float:
    """Return what the images are worth if those of a group always agree (Kish, 1965). Equal groups count one each."""
    if groups is None:
        return images
    return images**2 / int(groups.unique(return_counts=True)[1].square().sum())


def bootstrap(statistic: Callable[..., float], *sets: tuple[int, Groups]) -> Interval:
    """Call `statistic` with resampled rows of each set, given by its size and its groups. Every call draws the same."""
    rng = np.random.default_rng(0)
    resamples = min(_MOST_RESAMPLES, max(_FEWEST_RESAMPLES, _DRAWS_IN_ALL // sum(size for size, _ in sets)))
    samplers = [_sampler(size, groups, rng) for size, groups in sets]
    values = [statistic(*(draw() for draw in samplers)) for _ in range(resamples)]
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL]).tolist()
    return {"low": low, "high": high}


def _sampler(size: int, groups: Groups, rng: np.random.Generator) -> Callable[[], np.ndarray]:
    if groups is None:
        return lambda: rng.integers(size, size=size)
    names, numbers = np.unique(groups.numpy(), return_inverse=True)

    def draw_whole_groups() -> np.ndarray:
        times_drawn = np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))
        return np.arange(size).repeat(times_drawn[numbers])

    return draw_whole_groups


def mean_interval(values: Tensor, groups: Groups = None) -> Interval:
    numbers = values.double().numpy()
    return bootstrap(lambda rows: numbers[rows].mean(), (len(numbers), groups))


def share_interval(hits: Tensor, groups: Groups = None) -> Interval:
    """Return Clopper and Pearson's exact interval. A bootstrap is far too narrow near 0 and 1."""
    return count_interval(int(hits.sum()), len(hits), groups)


def count_interval(count: int, total: int, groups: Groups = None) -> Interval:
    """Return the exact interval of the share `count` of `total`.

    Args:
        count: The hits.
        total: The images, at least one.
        groups: Theirs.
    """
    (low,), (high,) = count_intervals(np.array([count]), total, groups)
    return {"low": float(low), "high": float(high)}


def count_intervals(counts: np.ndarray, total: int, groups: Groups = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the upper ends of several such intervals.

    Args:
        counts: The hits of each share, [shares].
        total: The images, at least one.
        groups: Theirs.
    """
    worth = independent_count(total, groups) / total
    hits = worth * counts
    misses = worth * (total - counts)
    low = np.where(counts == 0, 0.0, beta.ppf(_TAIL, hits, misses + 1))
    high = np.where(counts == total, 1.0, beta.isf(_TAIL, hits + 1, misses))
    return low, high


def auroc_interval(
    id_scores: Tensor, ood_scores: Tensor, id_groups: Groups = None, ood_groups: Groups = None
) -> Interval:
    """Resample both sets. Sorting once, and counting for each resample, is much faster than sorting each."""
    order = id_scores.argsort()
    known, strange = id_scores[order].numpy(), ood_scores.numpy()
    below, not_above = (np.searchsorted(known, strange, side) for side in ("left", "right"))

    def auroc(id_rows: np.ndarray, ood_rows: np.ndarray) -> float:
        drawn_before = np.bincount(id_rows + 1, minlength=len(known) + 1).cumsum()
        return float((drawn_before[below[ood_rows]] + drawn_before[not_above[ood_rows]]).mean() / (2 * len(id_rows)))

    interval = bootstrap(auroc, (len(known), groups_among(id_groups, order)), (len(strange), ood_groups))
    # A perfect AUROC is perfect in every resample. So widen to the exact bound for a perfect share of the smaller set.
    sure = _TAIL ** (1 / min(independent_count(len(known), id_groups), independent_count(len(strange), ood_groups)))
    return {"low": min(interval["low"], sure), "high": max(interval["high"], 1 - sure)}


def share_change_interval(before: Share, after: Share, groups: Groups = None) -> Interval:
    """Return an interval for `after` less `before`, two shares that were measured on the same images.

    It is a normal interval, after adding one group that changes in each direction, so that a few groups which all
    agree don't pass for certainty. For shares of all the images, this is Bonett and Price's adjusted Wald interval
    (2012). For shares of different subsets, the variance is by the delta method.

    Args:
        before: The earlier share.
        after: The later share, with the images in the same order.
        groups: Those of the images.
    """
    old, old_influence = _with_added_groups(before, groups, [1, 0])
    new, new_influence = _with_added_groups(after, groups, [0, 1])
    margin = float(norm.isf(_TAIL) * np.linalg.norm(new_influence - old_influence))
    measured = after.value - before.value
    return {
        "low": max(-1.0, min(new - old - margin, measured)),
        "high": min(1.0, max(new - old + margin, measured)),
    }


def _with_added_groups(share: Share, groups: Groups, added_hits: list[int]) -> tuple[float, np.ndarray]:
    """Return the share, and how far each group moves it, [groups]."""
    numbers = np.arange(len(share.hits)) if groups is None else groups.numpy()
    sizes = np.bincount(numbers, share.among.numpy())
    usual_size = np.average(sizes, weights=sizes)
    hits = np.concatenate([np.bincount(numbers, share.hits.numpy()), usual_size * np.array(added_hits)])
    among = np.concatenate([sizes, np.full(len(added_hits), usual_size)])
    value = float(hits.sum() / among.sum())
    return value, (hits - value * among) / among.sum()
