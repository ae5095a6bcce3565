"""Segmentation masks among a source's photos."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from PIL import Image

from rlle.data.images.pixels import Decoding
from rlle.data.items import BrokenItem, Item, sample_rows
from rlle.data.marks import reviewed_digest
from rlle.data.pages import without_page
from rlle.errors import UnreadableImageError, listing
from rlle.runtime.events import log

_WORDS = "masks?|seg|segmentations?|gt|ground[ _-]?truth|annotations?|labels?|trimaps?"
_MASK_NAME = re.compile(rf"(?:.*[ _.-])?(?:{_WORDS})", re.IGNORECASE)
_MASK_STEM = re.compile(rf"(.+?)[ _.-](?:{_WORDS})(?:[ _-]?\d+)?|(?:{_WORDS})[ _-](.+)", re.IGNORECASE)
# Of two files with one stem, the mask is the one whose suffix comes later here. Any other suffix comes first.
_LOSSLESS = (".tif", ".tiff", ".pgm", ".bmp", ".png", ".gif")
_FEWEST_MASKS = 3
_INSPECTED = 8
_FEW_COLOURS = 8
_SHARE_IN_FEW_COLOURS = 0.9


def is_mask_name(name: str) -> bool:
    """Tell the name of a folder or a column of masks."""
    return bool(_MASK_NAME.fullmatch(name))


def without_masks(items: list[Item], source: str, as_written: str) -> list[Item]:
    """Leave out images that are named after others, as masks are, and also look like masks."""
    masks = _named_after_others(items)
    if not masks or len(masks) < min(_FEWEST_MASKS, len(items) // 2):  # One pair of names may be chance.
        return items
    inspected = [masks[row] for row in sample_rows(len(masks), _INSPECTED)]
    if 2 * sum(map(_has_few_colours, inspected)) <= len(inspected):
        return items
    log.warning(
        "Leaving out %s images of %s that look like masks of the others: %s. If they are photos, %s.",
        f"{len(masks):,}",
        source,
        listing((mask.path for mask in masks), 2),
        as_written,
    )
    left_out = set(masks)
    return [item for item in items if item not in left_out]


def _named_after_others(items: Sequence[Item]) -> list[Item]:
    """Return `a.png` beside `a.jpg`, `a_mask.png` beside `a.png`, and `masks/a.png` where another folder has an `a`."""
    twins: dict[tuple[str, str], list[Item]] = defaultdict(list)
    for item in items:
        if isinstance(item, BrokenItem) or reviewed_digest(item):  # A person has seen that one.
            continue
        folder, name = os.path.split(without_page(item.path).replace("#", "/"))
        stem, suffix = os.path.splitext(name)  # noqa: PTH122
        if suffix:  # A row of an array has none.
            twins[folder, stem].append(item)
    in_mask_folder = {folder: any(map(is_mask_name, PurePath(folder).parts[-2:])) for folder, _ in twins}
    photo_stems = {stem for folder, stem in twins if not in_mask_folder[folder]}
    masks = []
    for (folder, stem), files in twins.items():
        match = _MASK_STEM.fullmatch(stem)
        photo_stem = (match[1] or match[2]) if match else stem
        if (match and (folder, photo_stem) in twins) or (in_mask_folder[folder] and photo_stem in photo_stems):
            masks += files
        elif len(files) > 1:
            least = min(map(_losslessness, files))
            masks += [file for file in files if _losslessness(file) > least]
    return masks


def _losslessness(item: Item) -> int:
    suffix = PurePath(without_page(item.path)).suffix.lower()
    return _LOSSLESS.index(suffix) if suffix in _LOSSLESS else -1


def _has_few_colours(item: Item) -> bool:
    try:
        picture = item.open(Decoding(least_side=64))
    except UnreadableImageError:  # It is named later.
        return False
    pixels = np.asarray(picture.resize((64, 64), Image.Resampling.NEAREST)).reshape(-1, 3)
    commonest = Counter(map(bytes, pixels)).most_common(_FEW_COLOURS)
    return sum(count for _, count in commonest) >= _SHARE_IN_FEW_COLOURS * len(pixels)
