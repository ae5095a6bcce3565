"""What decoding makes of one image, and of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from rlle.data.images.decoding import decoding_memory
from rlle.data.images.pixels import Decoding, size_of
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import Item
from rlle.errors import UnreadableImageError

# The width and height of the decoded picture that was cropped, or why there is none.
Outcome = tuple[int, int] | str


@dataclass(frozen=True)
class Batch:
    paths: list[str]
    errors: list[str | None]
    """For each path, why its image is missing from `pixels`."""
    pixels: np.ndarray  # uint8 [readable images, height, width, 3]
    sizes: list[tuple[int, int]]
    """For each readable image, the width and height of the decoded picture that its pixels were cropped from."""

    @classmethod
    def of(cls, items: Sequence[Item], outcomes: Sequence[Outcome], pixels: np.ndarray) -> "Batch":
        """`pixels` has a row for every item. Those of the unreadable ones are dropped."""
        errors = [outcome if isinstance(outcome, str) else None for outcome in outcomes]
        sizes = [outcome for outcome in outcomes if not isinstance(outcome, str)]
        if len(sizes) < len(items):
            pixels = pixels[[error is None for error in errors]]
        return cls([item.path for item in items], errors, pixels, sizes)


@dataclass(frozen=True, slots=True, eq=False)
class LoadedItem(Item):
    """An image whose pixels are ready for the backbone, so that a batch need not wait for them."""

    original: Item
    outcome: Outcome
    pixels: np.ndarray  # uint8 [height, width, 3]

    def open(self, decoding: Decoding) -> Image.Image:
        return self.original.open(decoding)

    def digest(self) -> bytes:
        return self.original.digest()


def empty_pixels(count: int, preprocessing: Preprocessing) -> np.ndarray:
    return np.empty((count, *preprocessing.size, 3), np.uint8)


def crop_into(row: np.ndarray, item: Item, preprocessing: Preprocessing, decoding: Decoding) -> Outcome:
    """Decode one image, and write what the backbone sees of it into `row`, [height, width, 3]."""
    if isinstance(item, LoadedItem):
        row[...] = item.pixels
        return item.outcome
    try:
        with decoding_memory.turn():  # The picture counts until it is cropped.
            return _write_crop(row, item, preprocessing, decoding)
    except UnreadableImageError as error:
        return str(error)


def _write_crop(row: np.ndarray, item: Item, preprocessing: Preprocessing, decoding: Decoding) -> Outcome:
    picture = item.decoded(decoding)
    row[...] = preprocessing.crop(picture)
    return size_of(picture)


def load_item(item: Item, preprocessing: Preprocessing) -> LoadedItem:
    """Decode and crop one image now, on this thread.

    Args:
        item: The image.
        preprocessing: That of the model which will get it.
    """
    (pixels,) = empty_pixels(1, preprocessing)
    outcome = crop_into(pixels, item, preprocessing, preprocessing.decoding())
    return LoadedItem(item.path, item.label, item, outcome, pixels)
