"""Decide which images must stay on one side of every split: as the user named them, or by their looks."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rlle.core.copies import copy_groups
from rlle.core.strays import MOST_STRAYS
from rlle.data.groups import named_groups
from rlle.data.items import Item
from rlle.data.names import canonical
from rlle.data.reading import Images
from rlle.errors import listing
from rlle.inference.features import Features
from rlle.models.ensemble import Classifier
from rlle.runtime.events import log

_LARGEST_GROUP = 0.5
# Without labels, a large group is likelier to be a class than copies. Left out whole, it would look unknown.
_LARGEST_UNLABELLED_GROUP = 0.1
_FEWEST_IMAGES = 10
_FEWEST_OF_A_PRODUCT = 7


def given_groups(items: Sequence[Item], rule: str, source: str) -> dict[str, bytes]:
    """Return the groups of `--groups`, by the images' paths."""
    named = zip(items, named_groups(items, rule, source), strict=True)
    return {item.path: group for item, group in named if group}


def groups_by_digest(sets: Sequence[Images], named: Mapping[str, bytes]) -> dict[bytes, bytes]:
    """An image without a group is its own. Of a file that is there twice, the first counts."""
    groups: dict[bytes, bytes] = {}
    for images in sets:
        for digest, item in zip(images.digests, images.items, strict=True):
            groups.setdefault(digest, named.get(item.path, digest))
    return groups


def find_groups(
    training: Images,
    given: Images,
    classifier: Classifier,
    named: Mapping[str, bytes] | None = None,
    *,
    inspects: bool = False,
) -> dict[bytes, bytes]:
    """Return the group of each training image and each `given` calibration image, by its digest.

    A model that `inspects` takes many like pictures for a product under a steady camera, and not for copies. Left out
    whole, that product would look unknown, and lift the threshold above every fault.
    """
    groups = groups_by_digest([training, given], named or {})
    will_be_split = not len(given)
    if named is not None:
        if will_be_split:
            _warn_of_single_groups(training, groups)
        return groups
    # A network from scratch was split before it had features, and must get the same split when it is continued.
    if classifier.origin.architecture.library == "scratch":
        return groups

    inseparable = []
    for name, features in _features_by_class([training, given]).items():
        numbers = copy_groups(torch.stack(list(features.values())))
        if will_be_split and _is_mostly_one_group(numbers, labelled=bool(name)):
            inseparable.append(name)
        else:
            numbers = _without_products(numbers) if inspects else numbers
            groups |= named_after_a_member(list(features), numbers)
    count = len(set(groups.values()))
    if inseparable:
        log.warning(
            "The images%s are so alike that near-copies of the calibration images stay in training. Expect more "
            "false alarms than stated, or give other images with --val.",
            f" of {listing(inseparable)}" if any(inseparable) else "",
        )
    elif will_be_split and count <= len(groups) / 2:
        log.info("The %d images are %d groups of near-copies. Each stays on one side of the split.", len(groups), count)
    return groups


def named_after_a_member(digests: Sequence[bytes], numbers: Sequence[int]) -> dict[bytes, bytes]:
    """Name each numbered group after the least of its digests, which does not depend on the images' order."""
    names: dict[int, bytes] = {}
    return {digest: names.setdefault(number, digest) for digest, number in sorted(zip(digests, numbers, strict=True))}


def _features_by_class(sets: Sequence[Images]) -> dict[str, dict[bytes, Tensor]]:
    """Keep the images' order, in which neighbouring frames of a video follow each other."""
    by_class: dict[str, dict[bytes, Tensor]] = defaultdict(dict)
    for images in sets:
        if isinstance(images, Features):
            for row in sorted(images.first_rows().values()):
                label = canonical(images.items[row].label or "")
                by_class[label][images.digests[row]] = images.values[row]
    return by_class


def _is_mostly_one_group(numbers: Sequence[int], *, labelled: bool) -> bool:
    if len(numbers) < _FEWEST_IMAGES:
        return False
    largest = max(Counter(numbers).values())
    if labelled:
        return largest > _LARGEST_GROUP * len(numbers)
    return largest > max(_FEWEST_IMAGES, _LARGEST_UNLABELLED_GROUP * len(numbers))


def _without_products(numbers: Sequence[int]) -> list[int]:
    sizes = Counter(numbers)
    fewest = min(_FEWEST_IMAGES, max(_FEWEST_OF_A_PRODUCT, MOST_STRAYS * len(numbers)))
    return [-1 - at if sizes[number] >= fewest else number for at, number in enumerate(numbers)]


def _warn_of_single_groups(training: Images, groups: Mapping[bytes, bytes]) -> None:
    by_class = defaultdict(set)
    for digest, item in zip(training.digests, training.items, strict=True):
        by_class[item.label].add(groups[digest])
    lone = sorted(name for name, found in by_class.items() if name and len(found) == 1)
    if lone:
        log.warning("These classes have only one group, so no stated rate covers them: %s.", listing(lone))
