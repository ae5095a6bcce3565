"""The kinds of image that a model knows. Each class is one, unless its images fall into clusters that lie well apart.

A folder of good parts may hold two products. Judged together, the more varied one would set the threshold for both.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlle.core.landmarks import distances_between, power_normalise

_NEIGHBOURS = 3
_FEWEST_IMAGES = 6
_MOST_IMAGES = 1000
# Nine in ten images of each side lie this many times as far from the other side as from their own neighbours.
_GAP = 1.4
_SHARE_APART = 0.9
_STEADY = 0.2  # bfloat16 moves an image by about 0.04.


@dataclass(frozen=True)
class Clusters:
    """Those of the classes that have several."""

    centres: Tensor  # [clusters, features], in the space of `power_normalise`
    classes: Tensor  # [clusters]: the class that each belongs to

    def fits(self, features: int, classes: int) -> bool:
        has_shapes = self.classes.ndim == 1 and self.centres.shape == (len(self.classes), features)
        return has_shapes and len(self.classes) > 0 and bool((self.classes < classes).all())

    def to(self, device: torch.device) -> "Clusters":
        return Clusters(self.centres.to(device), self.classes.to(device))

    def assign(self, features: Tensor, labels: Tensor, class_count: int) -> Tensor:
        """Return each image's cluster, [images]: its label, or `class_count` plus its nearest centre of that class."""
        of_its_class = (self.classes == labels[:, None]).to(features.dtype)  # [images, clusters]
        # Distances are at most 2, so the centres of other classes never win.
        nearest = (torch.cdist(power_normalise(features), self.centres) - 4 * of_its_class).argmin(1)
        return torch.where(of_its_class.amax(1) > 0, class_count + nearest, labels)


def find_clusters(features: Tensor, labels: Tensor, groups: Tensor) -> Clusters | None:
    """Return None if every class is of one kind. An image's own group doesn't count among its neighbours."""
    centres = []
    classes = []
    for label in labels.unique().tolist():
        rows = _some_of(labels == label)
        points = power_normalise(features[rows])
        parts = _parts(points, groups[rows])
        if len(parts) > 1:
            centres += [points[part].mean(0) for part in parts]
            classes += [label] * len(parts)
    return Clusters(torch.stack(centres), torch.tensor(classes)) if centres else None


def is_steady(features: Tensor, labels: Tensor) -> bool:
    """Tell whether a tenth of some class's images are so alike that half precision's rounding would rival that."""
    for label in labels.unique():
        points = power_normalise(features[_some_of(labels == label)])
        if len(points) > _FEWEST_IMAGES:
            reach = distances_between(points, points).kthvalue(max(_FEWEST_IMAGES, len(points) // 20)).values
            if reach.quantile(0.1) < _STEADY:
                return True
    return False


def _some_of(marked: Tensor) -> Tensor:
    rows = marked.nonzero()[:, 0]
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_MOST_IMAGES]]


def _parts(points: Tensor, groups: Tensor) -> list[list[int]]:
    """Walk down the tree of average linkage, for as long as its branches lie apart."""
    from scipy.cluster.hierarchy import ClusterNode, linkage, to_tree  # Slow to import, and scoring never needs it.

    if len(points) < 2 * _FEWEST_IMAGES:
        return []
    distances = distances_between(points, points)
    pairs = torch.triu_indices(len(points), len(points), 1)
    root = to_tree(linkage(distances[pairs[0], pairs[1]].double().numpy(), "average"))
    distances[groups[:, None] == groups] = torch.inf

    def is_apart(own: list[int], others: list[int]) -> bool:
        near = distances[own][:, own].kthvalue(_NEIGHBOURS, dim=1).values
        far = distances[own][:, others].amin(1)
        return bool((far > _GAP * near).double().mean() >= _SHARE_APART)

    def split(node: ClusterNode) -> list[list[int]]:
        whole = node.pre_order()
        while node.count >= 2 * _FEWEST_IMAGES:
            small, large = sorted((node.left, node.right), key=lambda branch: branch.count)
            first, second = small.pre_order(), large.pre_order()
            if small.count < _FEWEST_IMAGES or groups[first].unique().numel() < _NEIGHBOURS:
                node = large  # A few odd images are no kind.
            elif is_apart(first, second) and is_apart(second, first):
                return [*split(small), *split(large)]
            else:
                break
        return [whole]

    return split(root)
