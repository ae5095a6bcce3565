"""How far a figure would move with other test images: 95% percentile bootstrap intervals."""

from collections.abc import Callable

import numpy as np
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
    """With all hits or none, resampling can't vary, so the exact binomial bound stands in."""
    bound = _TAIL ** (1 / len(hits))
    if hits.all():
        return {"low": bound, "high": 1.0}
    return mean_interval(hits) if hits.any() else {"low": 0.0, "high": 1 - bound}


def auroc_interval(id_scores: Tensor, ood_scores: Tensor) -> Interval:
    """Resample both sets. Sorting once, and counting for each resample, is much faster than sorting each."""
    known, strange = np.sort(id_scores.numpy()), ood_scores.numpy()
    below, not_above = (np.searchsorted(known, strange, side) for side in ("left", "right"))

    def auroc(id_rows: np.ndarray, ood_rows: np.ndarray) -> float:
        drawn_before = np.bincount(id_rows + 1, minlength=len(known) + 1).cumsum()
        return float((drawn_before[below[ood_rows]] + drawn_before[not_above[ood_rows]]).mean() / (2 * len(known)))

    return bootstrap(auroc, len(known), len(strange))
