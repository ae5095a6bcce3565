"""Choose the images that are most worth labelling."""

import torch
from torch import Tensor

from rlle.core.landmarks import evened

# Near-copies are closer than this share of the way from a typical image to its third nearest neighbour.
_COPY_DISTANCE, _NEIGHBOURS = 0.5, 3
_TYPICAL_IMAGES = 512
_CANDIDATES_AT_ONCE = 512


def most_informative(uncertainty: Tensor, features: Tensor, count: int, anchors: Tensor | None) -> list[int]:
    """Return up to `count` rows, most uncertain first, skipping each near-copy of a row that is already chosen.

    The model's `anchors` say how far apart different images lie. The pool itself is a poor second choice for that,
    since it may be mostly copies.
    """
    typical = evened(features[:: 1 + len(features) // _TYPICAL_IMAGES]) if anchors is None else anchors
    neighbours = _distances(typical, typical).topk(min(_NEIGHBOURS + 1, len(typical)), largest=False).values
    reach = _COPY_DISTANCE * neighbours[:, -1].median()
    chosen: list[int] = []
    for rows in uncertainty.argsort(descending=True, stable=True).split(_CANDIDATES_AT_ONCE):
        points = evened(features[rows])
        taken = (_distances(points, evened(features[chosen])) < reach).any(1)
        copies = _distances(points, points) < reach
        for position, row in enumerate(rows.tolist()):
            if not taken[position]:
                chosen.append(row)
                taken |= copies[position]
                if len(chosen) == count:
                    return chosen
    return chosen


def _distances(first: Tensor, second: Tensor) -> Tensor:
    return torch.cdist(first.double(), second.double())
