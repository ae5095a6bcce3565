"""How far a figure would move with other test images: 95% intervals, by a percentile bootstrap."""

from collections.abc import Callable

import numpy as np
from scipy.stats import binomtest
from torch import Tensor

Interval = dict[str, float]

_TAIL = 0.025
_MOST_RESAMPLES, _FEWEST_RESAMPLES = 1000, 200
_DRAWS_IN_ALL = 10_000_000


def bootstrap(statistic: Callable[..., float], *sizes: int) -> Interval:
    """Call `statistic` with one array of resampled rows for each of `sizes`. The draws are the same in every call."""
    rng = np.random.default_rng(0)
    resamples = min(_MOST_RESAMPLES, max(_FEWEST_RESAMPLES, _DRAWS_IN_ALL // sum(sizes)))
    values = [statistic(*(rng.integers(size, size=size) for size in sizes)) for _ in range(resamples)]
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL]).tolist()
    return {"low": low, "high": high}


def mean_interval(values: Tensor) -> Interval:
    numbers = values.double().numpy()
    return bootstrap(lambda rows: numbers[rows].mean(), len(numbers))


def share_interval(hits: Tensor) -> Interval:
    """Return Clopper and Pearson's exact interval. A bootstrap is far too narrow near 0 and 1."""
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci(1 - 2 * _TAIL)
    return {"low": float(low), "high": float(high)}


def auroc_interval(id_scores: Tensor, ood_scores: Tensor) -> Interval:
    """Resample both sets. Sorting once, and counting for each resample, is much faster than sorting each."""
    known, strange = np.sort(id_scores.numpy()), ood_scores.numpy()
    below, not_above = (np.searchsorted(known, strange, side) for side in ("left", "right"))

    def auroc(id_rows: np.ndarray, ood_rows: np.ndarray) -> float:
        drawn_before = np.bincount(id_rows + 1, minlength=len(known) + 1).cumsum()
        return float((drawn_before[below[ood_rows]] + drawn_before[not_above[ood_rows]]).mean() / (2 * len(known)))

    interval = bootstrap(auroc, len(known), len(strange))
    # Resampling can't show the images that the smaller set happened to miss, which even a perfect score allows for.
    sure = _TAIL ** (1 / min(len(known), len(strange)))
    return {"low": min(interval["low"], sure), "high": max(interval["high"], 1 - sure)}
