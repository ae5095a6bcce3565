"""Find images that are the same picture saved again, by their features."""

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

_NEIGHBOURS = 10
# Copies are closer to each other than this share of the way to their tenth neighbour.
_COPY_DISTANCE = 0.5
_LEAST_REACH = 0.4
_DISTANCES_AT_ONCE = 1 << 24


def copy_groups(features: Tensor) -> list[int]:
    """Number the groups of near-identical rows in features [images, features].

    Distances count relative to each image's own neighbourhood, so one rule suits every backbone.
    """
    count = len(features)
    if count < 3:
        return list(range(count))
    centred = features - features.mean(0)
    nearest = [
        torch.cdist(chunk, centred).topk(min(_NEIGHBOURS + 1, count), largest=False)
        for chunk in centred.split(max(1, _DISTANCES_AT_ONCE // count))
    ]
    distances, neighbours = (torch.cat(column) for column in zip(*nearest, strict=True))  # [images, neighbours]
    # With many copies the tenth neighbour is a copy too, so the spread of all the rows sets a floor.
    reach = distances[:, -1].clamp_min(_LEAST_REACH * centred.norm(dim=1).median())
    rows, ranks = (distances < _COPY_DISTANCE * torch.minimum(reach[:, None], reach[neighbours])).nonzero().T
    links = coo_array(([1] * len(rows), (rows.numpy(), neighbours[rows, ranks].numpy())), shape=(count, count))
    return list(map(int, connected_components(links, directed=False)[1]))
