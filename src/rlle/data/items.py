"""One image of a source, not yet decoded."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from rlle.data.decoding import decode, peak_of
from rlle.data.pixels import Decoding, from_array, peak_count, to_srgb
from rlle.errors import UnreadableImageError, first_line

DIGEST_SIZE = 16
MAX_FILE_BYTES = 1 << 30


def digest_of(*parts: bytes | str) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="surrogateescape") if isinstance(part, str) else part)
        digest.update(b"\0")
    return digest.digest()[:DIGEST_SIZE]


def check_size(size: int) -> None:
    """Refuse a file or archive member before it is read into memory."""
    if size > MAX_FILE_BYTES:
        raise UnreadableImageError(f"it has {size:,} bytes, over the limit of {MAX_FILE_BYTES >> 30} GiB")


@dataclass(frozen=True, slots=True, eq=False)
class Item(ABC):
    """The methods may run on any thread, and raise `UnreadableImageError`."""

    path: str
    label: str | None

    @abstractmethod
    def open(self, decoding: Decoding) -> Image.Image:
        """Return the upright 8-bit RGB picture."""

    @abstractmethod
    def digest(self) -> bytes:
        """Identify the content, whatever the name."""

    def peak(self) -> float | None:
        """Return the brightest value if the image has more than 8 bits, else None."""
        return None


@dataclass(frozen=True, slots=True, eq=False)
class EncodedItem(Item):
    """The bytes of an image file, wherever they are kept."""

    @abstractmethod
    def read(self) -> bytes: ...

    def open(self, decoding: Decoding) -> Image.Image:
        return decode(self.read(), decoding)

    def digest(self) -> bytes:
        return digest_of(self.read())

    def peak(self) -> float | None:
        return peak_of(self.read())


@dataclass(frozen=True, slots=True, eq=False)
class BrokenItem(EncodedItem):
    """Stands where an image should have been, so that it gets a row."""

    reason: str

    def read(self) -> bytes:
        raise UnreadableImageError(self.reason)


@dataclass(frozen=True, slots=True, eq=False)
class FileItem(EncodedItem):
    def read(self) -> bytes:
        file = Path(self.path)
        try:
            check_size(file.stat().st_size)
            if not file.is_file():  # Reading a pipe or a device might never end.
                raise UnreadableImageError("not a regular file")
            return file.read_bytes()
        except (OSError, ValueError) as error:
            raise UnreadableImageError(first_line(error)) from error


@dataclass(frozen=True, slots=True, eq=False)
class ArrayItem(Item):
    pixels: np.ndarray  # [height, width] or [height, width, channels]

    def open(self, decoding: Decoding) -> Image.Image:
        return to_srgb(from_array(self.pixels, decoding), None)

    def digest(self) -> bytes:
        return digest_of(f"{self.pixels.shape}{self.pixels.dtype}", self.pixels.tobytes())

    def peak(self) -> float | None:
        return peak_count(self.pixels)


@dataclass(frozen=True)
class Unreadable:
    path: str
    error: str
