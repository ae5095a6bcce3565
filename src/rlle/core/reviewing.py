"""Which images a person's few answers are best spent on: those on which the verdict may be wrong.

The strangest images are nearly all caught already, so teaching them changes little. The mistakes lie around the
threshold: unknowns just below it, and false alarms just above. An answer also helps with the images that resemble its
own, so each pick is the one that best stands for the doubtful images that no earlier pick does (facility location).
"""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from rlle.core.landmarks import distances_between, power_normalise

Side = Literal["passed", "rejected", "strangest"]

_MOST_CANDIDATES = 2000
_MOST_SPREAD = 200
_KERNEL_WIDTH = 0.25  # Of the candidates' mean squared distance.
# The third of every ten cards is one of the strangest, so that a new kind of thing is seen.
_STRANGEST_TURNS = range(2, _MOST_SPREAD, 10)


def in_order_of_worth(novelty: Tensor, p_values: Tensor, features: Tensor, false_alarm: float) -> dict[int, Side]:
    """Return every row, the worthiest first, with the side that it is taken for. `features` are [images, features]."""
    is_unknown = p_values <= false_alarm
    doubt = (-(p_values / false_alarm).log().square() / 2).exp().float()  # 1 at the threshold.
    by_doubt = doubt.argsort(descending=True, stable=True)
    by_novelty = novelty.argsort(descending=True, stable=True)
    candidates = by_doubt[:_MOST_CANDIDATES]

    strangest = iter(by_novelty[is_unknown[by_novelty]].tolist())
    varied = (int(candidates[at]) for at in _by_coverage(features[candidates], doubt[candidates]))
    order: dict[int, Side] = {}
    for turn in range(min(_MOST_SPREAD, len(candidates))):
        row = next((row for row in strangest if row not in order), None) if turn in _STRANGEST_TURNS else None
        if row is None:
            row = next(row for row in varied if row not in order)
            order[row] = "rejected" if is_unknown[row] else "passed"
        else:
            order[row] = "strangest"
    for row in by_doubt.tolist():
        order.setdefault(row, "rejected" if is_unknown[row] else "passed")
    return order


def worth_of(order: dict[int, Side]) -> Tensor:
    """Return a number for each row, [images], which is highest for the first in `order`."""
    return -torch.tensor(list(order)).argsort()


def _by_coverage(features: Tensor, weights: Tensor) -> Iterator[int]:
    """Yield each row once: the one that most raises the weighted likeness of all rows to their nearest yielded one."""
    points = power_normalise(features)
    squares = distances_between(points, points).square()
    likeness = (-squares / (_KERNEL_WIDTH * squares.mean()).clamp_min(1e-12)).exp()  # [rows, rows]
    covered = torch.zeros(len(points))
    is_taken = torch.zeros(len(points), dtype=torch.bool)
    for _ in points:
        gains = (likeness - covered).clamp_min(0) @ weights
        row = int(gains.masked_fill(is_taken, -1).argmax())
        is_taken[row] = True
        covered = covered.maximum(likeness[row])
        yield row
