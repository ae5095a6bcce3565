"""Near-duplicate images, found by their features: to keep them on one side of a split, or to pick only one."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.stats import rankdata
from torch import Tensor
from torch.nn.functional import normalize

from rlle.core.landmarks import power_normalise

_NEIGHBOURS = 10
# Copies are closer to each other than this share of the way to their tenth neighbour.
_COPY_DISTANCE = 0.5
_LEAST_REACH = 0.4
_DISTANCES_AT_ONCE = 1 << 24
# A cluster of augmented copies forms within this share of the usual distance, before it joins another (the gap).
_CLUSTER_DISTANCE, _CLUSTER_GAP, _LARGEST_CLUSTER = 0.7, 0.9, 0.25
# Ordinary images have a few such clusters too, and a few that follow their nearest. Only where most do, it counts.
_MOST_IMAGES, _FEWEST_IMAGES, _FOLLOWING_RANK = 0.6, 20, 3
# In a pool to pick from, the yardstick is the way from a typical image to its third neighbour.
_TYPICAL_NEIGHBOURS, _TYPICAL_IMAGES = 3, 512
_CANDIDATES_AT_ONCE = 512
# Shots of one object are within this share of the way to their tenth neighbour, in features and layout together.
_SHOT_DISTANCE = 0.7
# Their layouts also correlate by three quarters or more, which for unit vectors is this distance.
_MOST_LAYOUT_DISTANCE = 0.7


def copy_groups(features: Tensor) -> list[int]:
    """Number the groups of related rows in one class's features [images, features].

    They are the same picture saved again, augmented copies, or neighbouring frames if the rows are in the order of
    their names. Distances count relative to those among the rows, so one rule suits every backbone.
    """
    count = len(features)
    if count < 3:
        return list(range(count))
    links = [_saved_again(features)]
    if count >= _FEWEST_IMAGES:
        points = power_normalise(features)
        distances, neighbours = _nearest(points)
        usual = torch.cdist(points, points[:: 1 + count // _TYPICAL_IMAGES]).median(1).values
        links += [_augmented(distances.numpy(), neighbours.numpy(), usual.numpy()), _frames(neighbours.numpy())]
    first, second = np.concatenate(links).T
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return list(map(int, connected_components(graph, directed=False)[1]))


def _nearest(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distances and the rows of each point's neighbours, itself among them: [points, neighbours]."""
    count, centred = len(points), points - points.mean(0)
    nearest = [
        torch.cdist(chunk, centred).topk(min(_NEIGHBOURS + 1, count), largest=False)
        for chunk in centred.split(max(1, _DISTANCES_AT_ONCE // count))
    ]
    return torch.cat([each.values for each in nearest]), torch.cat([each.indices for each in nearest])


def _saved_again(features: Tensor) -> np.ndarray:
    """Like the next two, return pairs of related rows, [pairs, 2]."""
    distances, neighbours = _nearest(features)
    # With many copies the tenth neighbour is a copy too, so the spread of all the rows sets a floor.
    reach = distances[:, -1].clamp_min(_LEAST_REACH * (features - features.mean(0)).norm(dim=1).median())
    rows, ranks = (distances < _COPY_DISTANCE * torch.minimum(reach[:, None], reach[neighbours])).nonzero().T
    return torch.stack([rows, neighbours[rows, ranks]], dim=1).numpy()


def _augmented(distances: np.ndarray, neighbours: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Single linkage. If most rows are in small, tight and isolated clusters, take all small and tight ones."""
    count, clusters = len(distances), DisjointSet(range(len(distances)))
    heights, scales, isolated, pairs = np.zeros(count), usual.astype(float), np.zeros(count, bool), []

    def is_tight(height: float, scale: float, size: int) -> bool:
        return 1 < size <= _LARGEST_CLUSTER * count and height < _CLUSTER_DISTANCE * scale / size

    def note_gap(root: int, distance: float) -> None:
        if (
            is_tight(heights[root], scales[root], clusters.subset_size(root))
            and heights[root] < _CLUSTER_GAP * distance
        ):
            isolated[list(clusters.subset(root))] = True

    for row, rank in zip(*np.unravel_index(distances.argsort(None, "stable"), distances.shape), strict=True):
        first, second, distance = clusters[row], clusters[neighbours[row, rank]], distances[row, rank]
        if first != second:
            note_gap(first, distance)
            note_gap(second, distance)
            clusters.merge(first, second)
            root = clusters[first]
            heights[root], scales[root] = distance, scales[first] + scales[second]
            if is_tight(distance, scales[root], clusters.subset_size(root)):
                pairs.append((first, second))
    for root in {clusters[row] for row in range(count)}:
        note_gap(root, np.inf)
    return np.array(pairs if isolated.mean() >= _MOST_IMAGES else [], np.int64).reshape(-1, 2)


def _frames(neighbours: np.ndarray) -> np.ndarray:
    """If most rows are followed by one of their very nearest, link each to the next where that is near at all."""
    is_next = neighbours == np.arange(1, len(neighbours) + 1)[:, None]
    in_sequence = is_next[:, : _FOLLOWING_RANK + 1].any(1).mean() >= _MOST_IMAGES
    rows = np.flatnonzero(is_next.any(1) & in_sequence)
    return np.stack([rows, rows + 1], axis=1)


def shot_groups(features: Tensor, pictures: Tensor) -> list[int]:
    """Number the groups of rows that show one object in one pose, as several exposures of a part do.

    Features alone would also join different objects of a rare kind, and pixels alone would join different parts in
    one jig. So two rows must be unusually close in both.

    Args:
        features: [images, features].
        pictures: Tiny grey versions of the images, [images, pixels].
    """
    count = len(features)
    if count < 3:
        return list(range(count))
    # The order of the pixels' brightness stays the same at any exposure.
    ranks = torch.from_numpy(rankdata(pictures.numpy(), axis=1))
    layouts = normalize(ranks - ranks.mean(1, keepdim=True))
    points = power_normalise(features)
    layout_distances = _distances(layouts, layouts)
    by_layout = _relative(layout_distances)
    by_features = _relative(_distances(points, points))
    together = (by_layout * by_features).sqrt()
    close = (together < _SHOT_DISTANCE) & (by_layout < 1) & (by_features < 1)
    pairs = (close & (layout_distances < _MOST_LAYOUT_DISTANCE)).triu(1).nonzero()

    groups = DisjointSet(range(count))
    for first, second in pairs[together[pairs[:, 0], pairs[:, 1]].argsort(stable=True)].tolist():
        # The limit keeps a chain of images, each like the next, from becoming one group.
        if groups.subset_size(first) + groups.subset_size(second) <= _NEIGHBOURS:
            groups.merge(first, second)
    return [groups[row] for row in range(count)]


def _relative(distances: Tensor) -> Tensor:
    """Divide distances [rows, rows] by the way to the tenth neighbour, of whichever row has that nearer."""
    reach = distances.kthvalue(min(_NEIGHBOURS + 1, len(distances))).values
    return distances / torch.minimum(reach[:, None], reach)


def representatives(
    worth: Tensor, features: Tensor, count: int, anchors: Tensor | None, groups: Sequence[Hashable] | None = None
) -> dict[int, list[int]]:
    """Choose up to `count` rows, the worthiest first. Each maps to its near-copies, which are passed over for it.

    Args:
        worth: What to rank by, [images].
        features: [images, features].
        count: The most rows to choose.
        anchors: The model's, which say how far apart different images lie. The pool itself is a poor second choice
            for that, since it may be mostly copies.
        groups: Each row's group. At most one row of a group is chosen.
    """
    typical = power_normalise(features[:: 1 + len(features) // _TYPICAL_IMAGES]) if anchors is None else anchors
    neighbours = _distances(typical, typical).topk(min(_TYPICAL_NEIGHBOURS + 1, len(typical)), largest=False).values
    reach = _COPY_DISTANCE * neighbours[:, -1].median()
    groups = groups or range(len(features))
    chosen: dict[int, list[int]] = {}
    by_group: dict[Hashable, int] = {}
    for rows in worth.argsort(descending=True, stable=True).split(_CANDIDATES_AT_ONCE):
        points = power_normalise(features[rows])
        earlier = list(chosen)
        original = torch.full((len(rows),), -1)
        if earlier:
            distances, nearest = _distances(points, power_normalise(features[earlier])).min(1)
            original = torch.where(distances < reach, torch.tensor(earlier)[nearest], original)
        for position, row in enumerate(rows.tolist()):
            leader = by_group.get(groups[row], int(original[position]))
            if leader >= 0:
                chosen[leader].append(row)
            elif len(chosen) < count:
                chosen[row] = []
                by_group[groups[row]] = row
                original[(original < 0) & (_distances(points[position, None], points)[0] < reach)] = row
    return chosen


def _distances(first: Tensor, second: Tensor) -> Tensor:
    return torch.cdist(first.double(), second.double())
