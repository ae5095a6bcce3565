"""Images that lie far from all the rest, such as blank frames, another product or glaring defects.

A few of them in the calibration would lift the threshold above every real fault, and several alike in training would
vouch for each other. So each is compared with more images than strays can number, as in SoftPatch (Jiang et al., 2022).
"""

import math

import torch
from torch import Tensor

from rlle.core.landmarks import distances_between, power_normalise

MOST_STRAYS = 0.12
"""Of a class. More images than that are a kind of their own."""
_FEWEST_IMAGES = 8
_MOST_COMPARED_IN_A_CLASS = 512
_MOST_COMPARED = 4096
_NEIGHBOURS = 3
_ROWS_AT_ONCE = 2048

# A suspect lies this many times as far from its class as the images around it do.
_SUSPECT = 1.2
# It is a stray if it lies this much further from any ordinary image than 99 in 100 of those do, and as far as
# any two of those lie apart, or as unrelated pictures do, ...
_BEYOND_ALL = 1.2
_UNRELATED = 0.8
# ... or this much further than those around it, which matters where one class is far steadier than another.
_BEYOND_ITS_OWN = 4.0

_IMAGES_FOR_PATCHES = 24
_STRANGEST_PATCHES = 3
_BEYOND_USUAL_PATCHES = 2.0
_LEAST_STRANGENESS = 2e-4  # Patches are kept in float16.


def find_strays(features: Tensor, classes: Tensor, groups: Tensor, trusted: Tensor) -> Tensor:
    """Mark the strays, [images]. An image that resembles those of another class is none: it may have a wrong label.

    Args:
        features: [images, features].
        classes: [images].
        groups: [images]. An image's own group does not vouch for it.
        trusted: The features of further images that are known to be ordinary, [images, features].
    """
    points = power_normalise(features)
    outlying = torch.ones(len(points))
    for label in classes.unique():
        outlying[classes == label] = _outlier_factors(points[classes == label])
    suspects = (outlying > _SUSPECT).nonzero()[:, 0]
    ordinary = _some((outlying <= _SUSPECT).nonzero()[:, 0], _MOST_COMPARED)
    strays = torch.zeros(len(points), dtype=torch.bool)
    if not len(suspects) or len(ordinary) < _FEWEST_IMAGES:
        return strays

    trusted = power_normalise(trusted[_some(torch.arange(len(trusted)), _MOST_COMPARED)])
    references = torch.cat([points[ordinary], trusted])
    reference_groups = torch.cat([groups[ordinary], groups.new_full((len(trusted),), -1)])

    def gaps_of(rows: Tensor) -> tuple[Tensor, Tensor]:
        distances = distances_between(points[rows], references)
        distances[groups[rows, None] == reference_groups] = torch.inf
        around = distances[:, : len(ordinary)].topk(_FEWEST_IMAGES, largest=False).indices
        return distances.topk(_NEIGHBOURS, largest=False).values.mean(1), around

    usual = torch.cat([gaps_of(rows)[0] for rows in ordinary.split(_ROWS_AT_ONCE)])
    usual = usual.where(usual.isfinite(), 0)
    typical = points[ordinary[:_MOST_COMPARED_IN_A_CLASS]]
    unrelated = distances_between(typical, typical).median().clamp_max(_UNRELATED)
    for rows in suspects.split(_ROWS_AT_ONCE):
        gaps, around = gaps_of(rows)
        beyond_all = gaps > max(_BEYOND_ALL * usual.quantile(0.99), unrelated)
        beyond_its_own = (outlying[rows] > _BEYOND_ITS_OWN) & (gaps > _BEYOND_ITS_OWN * usual[around].amax(1))
        strays[rows] = (beyond_all | beyond_its_own) & gaps.isfinite() & usual.any()
    return _unless_many(strays, classes)


def find_strays_by_patches(vectors: Tensor, clusters: Tensor, groups: Tensor) -> Tensor:
    """Mark the images with a spot that is far stranger than any of most others of their kind, [images].

    Args:
        vectors: What `patch_vectors` gave, [images, rows, columns, channels].
        clusters: [images].
        groups: [images].
    """
    strangeness = torch.zeros(len(vectors))
    for cluster in clusters.unique():
        members = (clusters == cluster).nonzero()[:, 0]
        compared = _some(members, _IMAGES_FOR_PATCHES)
        if len(members) < _FEWEST_IMAGES:
            continue
        references = vectors[compared].flatten(0, 2).float()
        for image in members.tolist():
            cosines = vectors[image].flatten(0, 1).float() @ references.T
            nearest = cosines.unflatten(1, (len(compared), -1)).amax(2)  # [patches, compared images]
            nearest[:, groups[compared] == groups[image]] = -1
            distances = 1 - nearest.topk(2 * math.ceil(MOST_STRAYS * len(compared))).values[:, -1]
            strangeness[image] = distances.topk(min(_STRANGEST_PATCHES, len(distances))).values.mean()
    return find_strays_by_strangeness(strangeness.where(strangeness < 2, 0), clusters)


def find_strays_by_strangeness(strangeness: Tensor, clusters: Tensor) -> Tensor:
    """The same for images whose `strangeness` [images] is known, to patches among which are no strays."""
    strays = torch.zeros(len(strangeness), dtype=torch.bool)
    for cluster in clusters.unique():
        own = clusters == cluster
        if own.sum() >= _FEWEST_IMAGES:
            usual = strangeness[own].quantile(1 - 1.25 * MOST_STRAYS).clamp_min(_LEAST_STRANGENESS)
            strays[own] = strangeness[own] > _BEYOND_USUAL_PATCHES * usual
    return _unless_many(strays, clusters)


def _outlier_factors(points: Tensor) -> Tensor:
    """Like the local outlier factor (Breunig et al., 2000), but looking past as many neighbours as may be strays."""
    if len(points) < _FEWEST_IMAGES:
        return torch.ones(len(points))
    compared = _some(torch.arange(len(points)), _MOST_COMPARED_IN_A_CLASS)
    passed = math.ceil(MOST_STRAYS * len(compared)) + 1
    distances, nearest = distances_between(points, points[compared]).topk(2 * passed + 1, largest=False)
    reach = distances[:, passed]
    return reach / reach[compared][nearest[:, passed:]].median(1).values.clamp_min(1e-6)


def _unless_many(strays: Tensor, classes: Tensor) -> Tensor:
    counts = classes.bincount()
    are_few = classes[strays].bincount(minlength=len(counts)) <= (MOST_STRAYS * counts).ceil()
    return strays & are_few[classes]


def _some(rows: Tensor, most: int) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most]]
