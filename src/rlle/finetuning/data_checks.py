"""Warnings about training images that will be learnt badly, or not as the user expects."""

from collections import Counter, defaultdict

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.data.names import canonical
from rlle.data.reading import Images
from rlle.errors import listing
from rlle.runtime.events import log

_FEW_IMAGES = 2
_HEAVY_IMBALANCE = 20


def warn_of_thin_classes(counts: Counter[str]) -> None:
    if not counts:
        return
    few = sorted(name for name, count in counts.items() if count <= _FEW_IMAGES)
    if few:
        log.warning("These classes have only one or two images, and will be learnt poorly: %s.", listing(few))
    ranked = counts.most_common()
    largest, most = ranked[0]
    smallest, least = ranked[-1]
    if most >= _HEAVY_IMBALANCE * least:
        log.warning(
            "The classes are heavily imbalanced: %s has %d images and %s has %d. The false-alarm rate and "
            "the coverage hold over all images. For the coverage of each class, score with --per-class.",
            largest,
            most,
            smallest,
            least,
        )


def warn_of_contradictions(images: Images) -> None:
    twice = [paths for paths in _paths_by_label(images).values() if len(paths) > 1]
    if twice:
        shown = (" = ".join(f"{path} ({label})" for label, path in paths.items()) for paths in twice)
        log.warning("%d images have two labels, and can't be learnt. Keep one each: %s.", len(twice), listing(shown, 3))


def warn_of_relabelling(images: Images, start: Checkpoint) -> None:
    """Name the images whose label differs from the one that the model has, which `teach` may have corrected."""
    if start.table is None:
        return
    changes = []
    for digest, paths in _paths_by_label(images).items():
        row = start.table.get(digest)
        label, path = next(iter(paths.items()))
        if row and row.label and label and row.label not in paths:
            changes.append(f"{path} ({row.label}, now {label})")
    if changes:
        log.warning(
            "The model had other labels for %d images, and this run replaces them: %s.",
            len(changes),
            listing(changes, 3),
        )


def _paths_by_label(images: Images) -> dict[bytes, dict[str, str]]:
    """Return, for each image, a path for each label that it is listed under."""
    paths: dict[bytes, dict[str, str]] = defaultdict(dict)
    for digest, item in zip(images.digests, images.items, strict=True):
        paths[digest].setdefault(canonical(item.label or ""), item.path)
    return paths
