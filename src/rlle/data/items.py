"""One image of a source, not yet decoded."""

import hashlib
import os
import pickle
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NoReturn

import numpy as np
from PIL import Image

from rlle.data.images.bit_depth import Raster, from_array
from rlle.data.images.decoding import as_unreadable, decode, decode_cheaply, footprint_of, peak_of, upright_rgb
from rlle.data.images.footprint import Footprint
from rlle.data.images.pixels import Decoding, Picture, to_srgb
from rlle.errors import InputError, UnreadableImageError, first_line

DIGEST_SIZE = 16
MAX_FILE_BYTES = 1 << 30

ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray

# A PIL image reads its file on first use, which two threads must not do at once.
_loading_picture = threading.Lock()


def digest_of(*parts: bytes | str) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="surrogateescape") if isinstance(part, str) else part)
        digest.update(b"\0")
    return digest.digest()[:DIGEST_SIZE]


def sample_rows(count: int, limit: int | None, skip: int = 0) -> np.ndarray:
    """Return, in order, up to `limit` rows of one fixed shuffle, after its first `skip`."""
    return np.sort(np.random.default_rng(0).permutation(count)[skip:][:limit])


def check_size(size: int) -> None:
    """Refuse a file or archive member before it is read into memory."""
    if size > MAX_FILE_BYTES:
        raise UnreadableImageError(f"it has {size:,} bytes, over the limit of {MAX_FILE_BYTES >> 30} GiB")


@dataclass(frozen=True, slots=True, eq=False)
class Item(ABC):
    """The methods may run on any thread, and raise `UnreadableImageError`. Pickled, it goes to a worker process."""

    path: str
    label: str | None
    columns: Mapping[str, str] | None = field(default=None, kw_only=True)
    """The other cells of its row in a table, by their titles."""

    @abstractmethod
    def open(self, decoding: Decoding) -> Image.Image:
        """Return the upright 8-bit RGB picture."""

    def decoded(self, decoding: Decoding) -> Picture:
        """Return the same pixels in whichever form costs least."""
        return self.open(decoding)

    @abstractmethod
    def digest(self) -> bytes:
        """Identify the content, whatever the name."""

    def peak(self) -> float | None:
        """Return the brightest value if the image has more than 8 bits, else None."""
        return None


@dataclass(frozen=True, slots=True, eq=False)
class EncodedItem(Item):
    """The bytes of an image file, wherever they are kept."""

    page: int | None = field(default=None, kw_only=True)
    """Which picture it is of a file that has several, from 0."""

    @abstractmethod
    def read(self) -> bytes: ...

    def read_start(self, size: int) -> bytes:
        """Return the first `size` bytes, which tell what kind of file it is."""
        return self.read()[:size]

    def open(self, decoding: Decoding) -> Image.Image:
        return decode(self.read(), self._of_page(decoding), self.path)

    def decoded(self, decoding: Decoding) -> Picture:
        return decode_cheaply(self.read(), self._of_page(decoding), self.path)

    def footprint(self, decoding: Decoding) -> Footprint:
        return footprint_of(self.read(), self._of_page(decoding))

    def digest(self) -> bytes:
        return digest_of(_digest_of_pages(self.read()), str(self.page)) if self.page else digest_of(self.read())

    def peak(self) -> float | None:
        return peak_of(self.read(), self.page)

    def _of_page(self, decoding: Decoding) -> Decoding:
        return decoding if self.page is None else replace(decoding, page=self.page)


# The pages of a file follow each other, so these two spare reading and hashing all of it for each.
@lru_cache(maxsize=1)
def _digest_of_pages(content: bytes) -> bytes:
    return digest_of(content)


@lru_cache(maxsize=1)
def _content_of_pages(file: Path, _inode: int, _changed_at: int) -> bytes:
    return file.read_bytes()


@dataclass(frozen=True, slots=True, eq=False)
class BrokenItem(EncodedItem):
    """An image that is known to be unreadable. It stays in the listing, so that it gets an error row."""

    reason: str

    def read(self) -> bytes:
        raise UnreadableImageError(self.reason)


@dataclass(frozen=True, slots=True, eq=False)
class FileItem(EncodedItem):
    def read(self) -> bytes:
        file = Path(self.path.removesuffix(f"#{self.page}") if self.page else self.path)
        try:
            status = file.stat()
            check_size(status.st_size)
            if not stat.S_ISREG(status.st_mode):  # Reading a pipe or a device might never end.
                raise UnreadableImageError("not a regular file")
            return _content_of_pages(file, status.st_ino, status.st_mtime_ns) if self.page else file.read_bytes()
        except (OSError, ValueError) as error:
            raise UnreadableImageError(first_line(error)) from error


@dataclass(frozen=True, slots=True, eq=False)
class RememberedItem(FileItem):
    """A file that a checkpoint lists. Another image may have taken its name since."""

    content_digest: bytes

    def read(self) -> bytes:
        content = FileItem.read(self)
        if digest_of(content) != self.content_digest:
            raise UnreadableImageError("the file has changed since the model saw it")
        return content


@dataclass(frozen=True, slots=True, eq=False)
class ArrayItem(Item):
    pixels: np.ndarray  # [height, width] or [height, width, channels]

    def open(self, decoding: Decoding) -> Image.Image:
        return to_srgb(from_array(self.pixels, decoding), None)

    def digest(self) -> bytes:
        return digest_of(f"{self.pixels.shape}{self.pixels.dtype}", self.pixels.tobytes())

    def peak(self) -> float | None:
        return Raster(self.pixels).peak()


@dataclass(frozen=True, slots=True, eq=False)
class BytesItem(EncodedItem):
    data: bytes

    def read(self) -> bytes:
        check_size(len(self.data))
        return self.data


@dataclass(frozen=True, slots=True, eq=False)
class PictureItem(Item):
    picture: Image.Image

    def open(self, decoding: Decoding) -> Image.Image:
        with _loading_picture, as_unreadable():
            return upright_rgb(self.picture, decoding)

    def digest(self) -> bytes:
        return ArrayItem(self.path, None, np.asarray(self.open(Decoding()))).digest()

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError("a pickled PIL image loses its tags")


def item_of(image: ImageLike, name: str) -> Item:
    """Wrap one image that a Python caller passed. One that has no path is called `name`."""
    if isinstance(image, str | os.PathLike):
        return FileItem(os.fsdecode(image), None)
    if isinstance(image, bytes | bytearray | memoryview):
        return BytesItem(name, None, bytes(image))
    if isinstance(image, Image.Image):
        return PictureItem(name, None, image) if all(image.size) else BrokenItem(name, None, "it has no pixels")
    if not isinstance(image, np.ndarray):
        raise InputError(
            f"Image {name} is of type {type(image).__name__}. Pass a path, encoded bytes, a PIL image or a NumPy array."
        )
    # Floats may be on any scale, or already normalised, and a guess would give wrong verdicts in silence.
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"Image {name} is an array of {image.dtype} {list(image.shape)}. Pass uint8 RGB, [height, width, 3]."
        )
    return ArrayItem(name, None, image) if image.size else BrokenItem(name, None, "it has no pixels")
