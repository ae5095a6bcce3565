"""The one decoder: from a file's bytes to the upright 8-bit RGB picture that a person would see."""

import io
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin

from rlle.data.images.bit_depth import Raster, deep_pixels, is_deep
from rlle.data.images.footprint import Footprint, drafted, peak_memory
from rlle.data.images.formats import CONVERT, HEIC_BRANDS, JPEG_SIGNATURE, TIFF_SIGNATURES, unsupported_format
from rlle.data.images.jpeg import jpeg_pixels
from rlle.data.images.pixels import HUGE_PIXELS, Decoding, Picture, is_srgb, reduced_srgb
from rlle.errors import UnreadableImageError, first_line, missing_extra
from rlle.runtime.memory import MemoryBudget

if TYPE_CHECKING:
    from rlle.data.images.tiff import Tiff

# All of a process's threads share this, so that many huge images take no more memory than one.
decoding_memory = MemoryBudget(1_000_000_000)
_NEGLIGIBLE_MEMORY = 32_000_000

# Recognised by content, whatever the suffix. Pillow's other plug-ins are left out: one runs Ghostscript.
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000"]
_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "TIFF": ".tif", "JPEG2000": ".jp2", "HEIF": ".heic"}
# A JPEG's further frames are previews and gain maps of the same picture.
_FORMATS_WITH_FRAMES = ("PNG", "WEBP", "GIF", "AVIF", "HEIF")

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# An RGB picture as it is stored, and its EXIF orientation.
_Stored = tuple[Image.Image, int]


def decode(data: bytes, decoding: Decoding, name: str = "An image") -> Image.Image:
    """Decode a file, or the page of it that `decoding` names. Of an animation it is the first frame.

    Args:
        data: The file's bytes.
        decoding: The bit depth, and how far a large picture may be reduced.
        name: What a warning calls the file.
    """
    decoder = _decode_tiff if data.startswith(TIFF_SIGNATURES) else _decode_by_pillow
    with as_unreadable(), decoding_memory.turn():
        # The decoder's own copy is freed before turning makes another.
        return _turned(*decoder(data, decoding, name))


def decode_cheaply(data: bytes, decoding: Decoding, name: str) -> Picture:
    """Return the same pixels as `decode`, and those of an ordinary JPEG as an array, which costs less."""
    if data.startswith(JPEG_SIGNATURE):
        with as_unreadable():
            pixels = _ordinary_jpeg(data, decoding)
        if pixels is not None:
            return pixels
    return decode(data, decoding, name)


def _ordinary_jpeg(data: bytes, decoding: Decoding) -> np.ndarray | None:
    """Return None unless it is whole and upright, needs no other colours, and takes little memory."""
    header = _open(data)
    if header.mode not in ("L", "RGB") or not is_srgb(header.info.get("icc_profile"), header.mode):
        return None
    footprint = drafted(header, data, decoding)
    footprint.check()
    if footprint.memory > _NEGLIGIBLE_MEMORY or _orientation(header) in _TO_UPRIGHT:
        return None
    return jpeg_pixels(data, header.size, is_reduced=header.size != footprint.size)


def footprint_of(data: bytes, decoding: Decoding) -> Footprint:
    """Read only the header, and return the image's size and the memory that `decode` would take.

    Args:
        data: The file's bytes.
        decoding: As for `decode`.
    """
    with as_unreadable():
        if data.startswith(TIFF_SIGNATURES):
            return _tiff_footprint(_open_tiff(data, decoding.page), decoding)
        return drafted(_open(data), data, decoding)


def suffix_of(data: bytes) -> str:
    """Return the usual suffix, with its dot, for a file that `decode` can read.

    Args:
        data: The file's bytes.
    """
    kind = "TIFF" if data.startswith(TIFF_SIGNATURES) else str(_open(data).format)
    return _SUFFIXES.get(kind, f".{kind.lower()}")


def peak_of(data: bytes, page: int | None = None) -> float | None:
    """Return the brightest value of a deep image. An 8-bit one gives None, without being decoded."""
    with as_unreadable(), decoding_memory.turn():
        raster = _deep_tiff(data, page) if data.startswith(TIFF_SIGNATURES) else _deep_by_pillow(data)
        peak = None if raster is None else raster.peak()
        del raster  # Before the next thread's turn.
        return peak


def upright_rgb(image: Image.Image, decoding: Decoding) -> Image.Image:
    """Obey the EXIF orientation, and convert to 8-bit sRGB.

    Args:
        image: An image that Pillow has opened or made.
        decoding: As for `decode`.
    """
    return _turned(*_rgb(image, decoding))


def _rgb(image: Image.Image, decoding: Decoding, data: bytes | None = None) -> _Stored:
    deep = deep_pixels(image, data)
    if deep is None:
        image.load()  # Before reading the orientation: Pillow turns a TIFF as it loads, and then drops the tag.
    profile = image.info.get("icc_profile")
    if deep is None:
        return reduced_srgb(image, profile, decoding), _orientation(image)
    picture = deep.srgb(profile, decoding)
    del deep  # To find a PNG's orientation, Pillow decodes it once more.
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        picture = ImageOps.invert(picture)  # A TIFF whose zero is white. Pillow handles that only at 8 bits.
    return picture, _orientation(image)


def _decode_by_pillow(data: bytes, decoding: Decoding, name: str) -> _Stored:
    image = _open(data)
    _make_room(drafted(image, data, decoding))
    with _blaming_size(image.size):
        stored = _rgb(image, decoding, data)
    if _has_more_frames(image):
        _warn_of_frames(decoding, name)
    return stored


def _decode_tiff(data: bytes, decoding: Decoding, name: str) -> _Stored:
    tiff = _open_tiff(data, decoding.page)
    _make_room(_tiff_footprint(tiff, decoding))
    with _blaming_size(tiff.size):
        return _everyday_tiff(tiff, data, decoding) if tiff.is_everyday else _banded_tiff(tiff, decoding, name)


def _deep_by_pillow(data: bytes) -> Raster | None:
    image = _open(data)
    if not is_deep(image, data):
        return None
    _make_room(drafted(image, data, Decoding()))
    return deep_pixels(image, data)


def _deep_tiff(data: bytes, page: int | None) -> Raster | None:
    tiff = _open_tiff(data, page)
    if tiff.is_everyday:
        return None
    _make_room(_tiff_footprint(tiff, Decoding()))
    return Raster(tiff.bands().pixels)


def _tiff_footprint(tiff: "Tiff", decoding: Decoding) -> Footprint:
    return Footprint(tiff.size, peak_memory(tiff.size, tiff.stored_bytes, decoding))


def _make_room(footprint: Footprint) -> None:
    footprint.check()
    if footprint.memory > _NEGLIGIBLE_MEMORY:
        decoding_memory.take(footprint.memory)


def _everyday_tiff(tiff: "Tiff", data: bytes, decoding: Decoding) -> _Stored:
    try:
        image = _PillowTiff(io.BytesIO(data), "")
        image.seek(tiff.page_number)
    except SyntaxError as error:
        raise UnreadableImageError(f"a kind of TIFF that rlle can't read: {tiff.layout}") from error
    return _rgb(image, decoding)


def _banded_tiff(tiff: "Tiff", decoding: Decoding, name: str) -> _Stored:
    bands = tiff.bands()
    if tiff.bit_depth:  # No value of the file can be brighter.
        decoding = replace(decoding, bit_depth=min(tiff.bit_depth, decoding.bit_depth or tiff.bit_depth))
    picture = Raster(bands.pixels).srgb(tiff.profile, decoding)
    if bands.used < bands.stored:
        used = "the first three are used, as red, green and blue" if bands.used == 3 else "the first is used, as grey"
        decoding.warn_once(
            f"{bands.used} bands",
            f"{name} has {bands.stored} bands. Of it and others like it, only {used}. To use other bands, save "
            "them as an RGB image.",
        )
    return ImageOps.invert(picture) if tiff.zero_is_white else picture, tiff.orientation


def _has_more_frames(image: Image.Image) -> bool:
    with suppress(Exception):  # A damaged second frame says nothing about the first.
        return image.format in _FORMATS_WITH_FRAMES and bool(getattr(image, "is_animated", False))
    return True


def _warn_of_frames(decoding: Decoding, name: str) -> None:
    decoding.warn_once(
        "frames",
        f"{name} has several frames. Of it and others like it, only the first is used. To use them all, "
        "save each as a file of its own.",
    )


def _turned(picture: Image.Image, orientation: int) -> Image.Image:
    turn = _TO_UPRIGHT.get(orientation)
    return picture if turn is None else picture.transpose(turn)


@contextmanager
def _blaming_size(size: tuple[int, int]) -> Iterator[None]:
    """Report a lack of memory as the fault of the image, if that is huge."""
    try:
        yield
    except MemoryError as error:
        if math.prod(size) <= HUGE_PIXELS:
            raise
        raise UnreadableImageError(f"too large for the free memory: {size[0]} x {size[1]}") from error


@contextmanager
def as_unreadable() -> Iterator[None]:
    """Report any failure inside the block as the fault of the image that is being read."""
    try:
        yield
    except (UnreadableImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError("over the limit of PIL.Image.MAX_IMAGE_PIXELS") from error
    except Exception as error:  # Each of Pillow's plug-ins has its own way to fail on a damaged file.
        raise UnreadableImageError(f"damaged image: {first_line(error)}") from error


class _PillowTiff(TiffImagePlugin.TiffImageFile):
    def load_prepare(self) -> None:
        # Pillow checks its pixel limit once more where it allocates a TIFF's memory.
        stored_size = (self.tag_v2[TiffImagePlugin.IMAGEWIDTH], self.tag_v2[TiffImagePlugin.IMAGELENGTH])
        self.im = Image.new(self.mode, stored_size, None).im
        super().load_prepare()


def _open(data: bytes) -> ImageFile.ImageFile:
    """Read the header.

    `Image.open` would refuse the photos of 200-megapixel phones, by a limit that only the whole process can raise.
    """
    if not data:
        raise UnreadableImageError("the file is empty")
    try:
        return _plugin_for(data)(io.BytesIO(data), "")
    except (SyntaxError, IndexError, TypeError, struct.error) as error:  # How plug-ins say "not my format".
        kind = unsupported_format(data)
        cause = f"; rlle does not read {kind} files. {CONVERT}" if kind else ""
        raise UnreadableImageError(f"not an image in a supported format{cause}") from error


def _open_tiff(data: bytes, page: int | None) -> "Tiff":
    from rlle.data.images.tiff import Tiff  # Not at the top: `--help` reads this module, and tifffile is slow to load.

    return Tiff(data, page)


def _plugin_for(data: bytes) -> Callable[[io.BytesIO, str], ImageFile.ImageFile]:
    if data[4:12] in HEIC_BRANDS and b"avif" not in data[12:40]:
        try:
            from pillow_heif import HeifImageFile
        except ImportError as error:
            raise UnreadableImageError(str(missing_extra("HEIC", "heic", "pillow-heif")).rstrip(".")) from error
        return cast(type[ImageFile.ImageFile], HeifImageFile)
    Image.init()
    for name in _FORMATS:
        plugin, accepts = Image.OPEN[name]
        if accepts and accepts(data[:16]) is True:  # Text in its place says that the codec is missing.
            return _PillowTiff if name == "TIFF" else plugin
    raise SyntaxError


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF data says nothing about the pixels.
        return 1
