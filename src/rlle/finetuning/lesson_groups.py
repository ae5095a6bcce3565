"""The groups of the images that `teach` adds: by the model's rule, and else by their looks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from rlle.checkpoints.table import FITTED, ImageTable, Role, Row
from rlle.core.copies import copy_groups
from rlle.core.landmarks import power_normalise
from rlle.data.groups import groups_where_named
from rlle.finetuning.rows import features_of, group_numbers
from rlle.runtime.events import log

# Copies are closer to each other than this share of the usual way from one group to the nearest other.
_COPY_DISTANCE = 0.5
_TYPICAL_IMAGES = 256
_ROWS_AT_ONCE = 1024


def regrouped(table: ImageTable, rule: str) -> ImageTable:
    """Apply another pattern to the model's own images. One whose path it does not match keeps its group."""
    rows = [row for row in table if row.path]
    named = groups_where_named([row.as_item() for row in rows], rule)
    return table.put(replace(row, group=group) for row, group in zip(rows, named, strict=True) if group)


def with_groups(rows: Sequence[Row], table: ImageTable, rule: str, width: int) -> list[Row]:
    """Give a group to each of the rows that is new to the table."""
    new = [row for row in rows if table.get(row.digest) is None]
    named = groups_where_named([row.as_item() for row in new], rule)
    groups = {row.digest: group for row, group in zip(new, named, strict=True) if group}
    unnamed = [row for row in new if row.digest not in groups]
    if rule and unnamed:
        log.info("--groups '%s' names no group for %d new images, so their looks decide.", rule, len(unnamed))
    if unnamed:
        groups |= _by_looks(unnamed, table.having(*FITTED, Role.HELD_OUT), width)
    return [replace(row, group=groups.get(row.digest, row.group)) for row in rows]


def _by_looks(new: Sequence[Row], known: Sequence[Row], width: int) -> dict[bytes, bytes]:
    """Only images of one label are compared: a defective part may look just like a good one."""
    known_points = power_normalise(features_of(known, width))
    reach = _COPY_DISTANCE * _usual_distance(known_points, group_numbers(known))
    groups: dict[bytes, bytes] = {}
    for label in dict.fromkeys(row.label for row in new):
        members = [row for row in new if row.label == label]
        features = features_of(members, width)
        alike = [at for at, row in enumerate(known) if row.label == label]
        copied = _copied(power_normalise(features), known_points[alike], reach)
        for cluster in _clusters(features, reach):
            # If one of them is a near-copy of a known image, all join that image's group.
            known_groups = [known[alike[copied[at]]].group for at in cluster if at in copied]
            group = min(known_groups or [members[at].digest for at in cluster])
            groups |= {members[at].digest: group for at in cluster}
    return groups


def _clusters(features: Tensor, reach: float) -> list[set[int]]:
    """Return the sets of rows that are near-copies of each other."""
    points = power_normalise(features)
    numbers = np.arange(len(points))
    for start in range(0, len(points), _ROWS_AT_ONCE):
        is_near = torch.cdist(points[start : start + _ROWS_AT_ONCE], points) < reach
        first, second = is_near.nonzero().T.numpy()
        numbers = _joined(numbers, start + first, second)
    # Frames and augmented copies lie further apart than that, and show only in the pattern of all the distances.
    _, leaders, groups = np.unique(copy_groups(features), return_index=True, return_inverse=True)
    numbers = _joined(numbers, np.arange(len(points)), leaders[groups])
    clusters = defaultdict(set)
    for at, number in enumerate(numbers.tolist()):
        clusters[number].add(at)
    return list(clusters.values())


def _joined(numbers: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Merge the numbered clusters of each pair of rows. Thousands of like frames make millions of pairs."""
    links = coo_array((np.ones(len(first), bool), (numbers[first], numbers[second])), shape=(len(numbers),) * 2)
    merged: np.ndarray = connected_components(links, directed=False)[1][numbers]
    return merged


def _copied(points: Tensor, originals: Tensor, reach: float) -> dict[int, int]:
    """Map each point that is a near-copy to the row of its original."""
    copied = {}
    for start in range(0, len(points) if len(originals) else 0, _ROWS_AT_ONCE):
        distances, nearest = torch.cdist(points[start : start + _ROWS_AT_ONCE], originals).min(1)
        for at in (distances < reach).nonzero()[:, 0].tolist():
            copied[start + at] = int(nearest[at])
    return copied


def _usual_distance(points: Tensor, groups: Tensor) -> float:
    """Return the median distance from an image to the nearest one of another group."""
    if len(groups.unique()) < 2:
        return 0.0
    typical = slice(None, None, 1 + len(points) // _TYPICAL_IMAGES)
    distances = torch.cdist(points[typical], points)  # [typical images, images]
    distances[groups[typical, None] == groups] = torch.inf
    return distances.amin(1).median().item()
