"""A look at a sample of the training pictures, before any network runs: their shapes, sizes and colours."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from rlle.data.images.pixels import Decoding
from rlle.data.items import EncodedItem, Item, sample_rows
from rlle.errors import UnreadableImageError
from rlle.runtime.events import log

_PICTURES = 48
_PICTURES_OF_A_CLASS = 8
_MOST_CLASSES = 30
_FEWEST_TO_COMPARE = 6
_SIDE = 32
_LARGER = 1.5  # In pixels.
_GREY_LEVELS_APART = 2


@dataclass(frozen=True)
class Glance:
    label: str | None
    size: tuple[int, int]
    """The upright picture's width and height."""
    is_grey: bool

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1]


def survey(items: Sequence[Item], bit_depth: int | None, workers: int) -> list[Glance]:
    """Look at a few pictures of each class. Those that can't be read are named later."""
    by_label = defaultdict(list)
    for item in items:
        by_label[item.label].append(item)
    classes = list(by_label.values())
    each = max(_PICTURES_OF_A_CLASS, _PICTURES // max(1, len(classes)))
    sample = [
        classes[number][row]
        for number in sample_rows(len(classes), _MOST_CLASSES)
        for row in sample_rows(len(classes[number]), each)
    ]
    with ThreadPoolExecutor(workers) as pool:
        return [glance for glance in pool.map(partial(_glance, bit_depth=bit_depth), sample) if glance]


def warn_of_shortcuts(glances: Sequence[Glance]) -> None:
    """A model learns whatever tells its classes apart. Only the user knows whether this will hold for new images."""
    by_label = defaultdict(list)
    for glance in glances:
        by_label[glance.label].append(glance)
    classes = {name: own for name, own in by_label.items() if name and len(own) >= _FEWEST_TO_COMPARE}
    if len(classes) < 2:
        return
    grey = [name for name, own in classes.items() if all(glance.is_grey for glance in own)]
    coloured = [name for name, own in classes.items() if not any(glance.is_grey for glance in own)]
    if grey and coloured:
        _warn(f"The pictures of {grey[0]} are grey, and those of {coloured[0]} are in colour", "make them all grey")
    largest = {name: max(own, key=lambda glance: glance.pixels) for name, own in classes.items()}
    smallest = {name: min(own, key=lambda glance: glance.pixels) for name, own in classes.items()}
    small = min(largest.values(), key=lambda glance: glance.pixels)
    large = max(smallest.values(), key=lambda glance: glance.pixels)
    if large.pixels >= _LARGER * small.pixels:
        sizes = [f"{width} x {height}" for width, height in (small.size, large.size)]
        _warn(
            f"The pictures of {small.label} have a size of up to {sizes[0]}, and those of {large.label} {sizes[1]} or "
            "more",
            f"add --resolution {min(small.size)}",
        )


def _warn(finding: str, remedy: str) -> None:
    log.warning(
        "%s. The model may learn that in place of what they show. If new images won't differ so, %s.", finding, remedy
    )


def _glance(item: Item, bit_depth: int | None) -> Glance | None:
    try:
        picture = item.open(Decoding(least_side=_SIDE, bit_depth=bit_depth))
        sides = item.footprint(Decoding()).size if isinstance(item, EncodedItem) else picture.size
    except UnreadableImageError:
        return None
    short, long = sorted(sides)
    colourfulness = np.ptp(np.asarray(picture.resize((_SIDE, _SIDE))), axis=2).max()
    size = (long, short) if picture.width > picture.height else (short, long)
    return Glance(item.label, size, bool(colourfulness <= _GREY_LEVELS_APART))
