"""Choose the images that are most worth labelling."""

from torch import Tensor

from rlle.core.copies import copy_groups

# Copies are told by their neighbours, so even a small choice looks at this many images.
_FEWEST_CANDIDATES = 1000


def most_informative(uncertainty: Tensor, features: Tensor, count: int) -> list[int]:
    """Return up to `count` rows, most uncertain first, with only the most uncertain of each group of near-copies."""
    ranking = uncertainty.argsort(descending=True, stable=True)
    candidates = max(_FEWEST_CANDIDATES, 2 * count)
    while True:
        rows, first = ranking[:candidates], dict[int, int]()
        for row, group in zip(rows.tolist(), copy_groups(features[rows]), strict=True):
            first.setdefault(group, row)
        if len(first) >= count or candidates >= len(ranking):
            return list(first.values())[:count]
        candidates *= 2
