"""What a checkpoint keeps of the training images' features, and where new features lie among them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

_PROTOTYPES, _ANCHORS, _EXAMPLE_ANCHORS = 32, 512, 256
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 10
# Hundreds of anchors among thousands of images serve as well after two rounds of k-means as after ten.
_DISTANCES_IN_ALL_ROUNDS = 10_000_000
_RIDGE = 0.1
# Copies give equal anchors, and so a singular system.
_JITTER = 1e-4
_LEAST_WIDTH = 1e-4


@dataclass(frozen=True)
class Landmarks:
    centre: Tensor  # [features]
    prototypes: Tensor  # [prototypes, features], of unit length
    anchors: Tensor  # [anchors, features], in the space of `power_normalise`
    width: Tensor  # [1], of the kernel around each anchor
    votes: Tensor  # [anchors, classes]; with examples of unknowns, followed by a second regression's classes + 1

    def to(self, device: torch.device) -> "Landmarks":
        return Landmarks(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def has_examples(self, classes: int) -> bool:
        return self.votes.shape[1:] == (2 * classes + 1,)

    def fits(self, features: int, classes: int) -> bool:
        classes = 2 * classes + 1 if self.has_examples(classes) else classes
        prototypes, anchors = (max(1, tensor.numel() // features) for tensor in (self.prototypes, self.anchors))
        shapes = [(features,), (prototypes, features), (anchors, features), (1,), (anchors, classes)]
        return [tensor.shape for tensor in vars(self).values()] == shapes

    def similarity(self, features: Tensor) -> Tensor:
        """Return the best cosine with a prototype, [images]."""
        return (normalize(features) @ self.prototypes.T).amax(1)

    def support(self, features: Tensor) -> Tensor:
        """Return the kernel regression, [images, columns of `votes`]: near 1 inside a class, and 0 far from it."""
        return _kernel(power_normalise(features), self.anchors, self.width) @ self.votes


def find_landmarks(
    features: Tensor, labels: Tensor, classes: int, seed: int, examples: Tensor | None = None
) -> Landmarks:
    """Summarise the training images, with a Nyström kernel ridge regression of their one-hot labels Y.

    votes = (K'K + ridge K_a)^-1 K'Y, for the Gaussian kernel K from the images to the anchors, and K_a among anchors.

    Args:
        features: [images, features].
        labels: Class indices, [images].
        classes: The number of classes.
        seed: Decides where the clustering starts.
        examples: The features of unknowns. A second regression has them as one more class, with anchors of their own.
    """
    order = _class_by_class(labels, seed)
    points = power_normalise(features)
    prototypes = normalize(_cluster(normalize(features), order[: max(_PROTOTYPES, classes)]))
    anchors = _cluster(points, order[: max(_ANCHORS, 2 * classes)])
    width = (points - points.mean(0)).square().sum(1).mean().clamp_min(_LEAST_WIDTH)[None]
    if examples is None or not len(examples):
        votes = _votes(*_moments(points, labels, classes, anchors, width), anchors, width)
        return Landmarks(features.mean(0), prototypes, anchors, width, votes)

    unknown = power_normalise(examples)
    label = labels.new_full((len(examples),), classes)
    known = slice(len(anchors))
    anchors = torch.cat([anchors, _cluster(unknown, _class_by_class(label, seed)[:_EXAMPLE_ANCHORS])])
    gram, by_class = _moments(points, labels, classes + 1, anchors, width)
    examples_gram, examples_by_class = _moments(unknown, label, classes + 1, anchors, width)
    first = _votes(gram[known, known], by_class[known, :classes], anchors[known], width)
    second = _votes(gram + examples_gram, by_class + examples_by_class, anchors, width)
    votes = torch.cat([pad(first, (0, 0, 0, len(anchors) - len(first))), second], dim=1)
    return Landmarks(features.mean(0), prototypes, anchors, width, votes)


def _moments(points: Tensor, labels: Tensor, classes: int, anchors: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """Return K'K [anchors, anchors] and K'Y [anchors, classes], which both add up over images."""
    nearness = _kernel(points, anchors, width).double()
    by_class = nearness.new_zeros(classes, len(anchors)).index_add_(0, labels, nearness)
    return nearness.T @ nearness, by_class.T


def _votes(gram: Tensor, by_class: Tensor, anchors: Tensor, width: Tensor) -> Tensor:
    among_anchors = _kernel(anchors, anchors, width).double()
    system = gram + _RIDGE * among_anchors + _JITTER * torch.eye(len(anchors))
    votes: Tensor = torch.linalg.solve(system, by_class)
    return votes.float().contiguous()


def power_normalise(features: Tensor) -> Tensor:
    """sign(z) sqrt|z| at unit length (Perronnin et al., 2010), so that a few large features don't decide distances."""
    return normalize(features.sign() * features.abs().sqrt())


def distances_between(points: Tensor, others: Tensor) -> Tensor:
    """Unit vectors that lie close together would lose their distance to rounding, unless centred first."""
    origin = others[0]
    return torch.cdist(points - origin, others - origin)


def _kernel(points: Tensor, anchors: Tensor, width: Tensor) -> Tensor:
    return (-distances_between(points, anchors).square() / width).exp()


def _class_by_class(labels: Tensor, seed: int) -> Tensor:
    """Shuffle the rows so that the classes take turns, and the first few hold every class."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    turns = torch.empty_like(order)
    for label in labels.unique():
        members = order[labels[order] == label]
        turns[members] = torch.arange(len(members))
    return order[turns[order].argsort(stable=True)]


def _cluster(points: Tensor, starts: Tensor) -> Tensor:
    """K-means from the rows `starts`. scikit-learn's adds in an order that varies, so it is not reproducible."""
    centres, nearest = points[starts], starts[:0]
    affordable = _DISTANCES_IN_ALL_ROUNDS // (len(points) * len(centres))
    for _ in range(min(max(affordable, _LEAST_ROUNDS), _MOST_ROUNDS)):
        distances = torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2)  # Squared, less |point|^2.
        before, nearest = nearest, distances.argmin(1)
        if torch.equal(before, nearest):
            break
        sizes = torch.bincount(nearest, minlength=len(centres))[:, None]
        centres = torch.where(sizes > 0, torch.zeros_like(centres).index_add_(0, nearest, points) / sizes, centres)
    return centres
