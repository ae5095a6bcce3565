"""The one decoder: from a file's bytes to the upright 8-bit RGB picture that a person would see."""

import io
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from rlle.data.pixels import Decoding, from_array, peak_count, to_srgb
from rlle.errors import UnreadableImageError, first_line, missing_extra

MAX_PIXELS = 300_000_000

IMAGE_SUFFIXES = frozenset((
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".bmp", ".dib", ".gif", ".tif", ".tiff",
    ".avif", ".heic", ".heif", ".hif", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".j2k",
))  # fmt: skip

# Recognised by content, whatever the suffix. Pillow's other plug-ins are left out: one runs Ghostscript.
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000"]
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1")

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

# Pillow has only a process-wide limit, and its default refuses the photos of 200-megapixel phones.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
# What matters of these ends up in the image's own error.
warnings.filterwarnings("ignore", module=r"PIL\.\w+ImagePlugin", category=UserWarning)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def looks_like_image(start: bytes) -> bool:
    """Judge a file that has no suffix by its first 16 bytes."""
    return start.startswith(_SIGNATURES) or start[8:12] in (b"WEBP", b"avif") or start[4:12] in _HEIC_BRANDS


def decode(data: bytes, decoding: Decoding) -> Image.Image:
    """Decode the first picture in `data`."""
    with _opened(data) as image:
        if decoding.least_side:
            image.draft(None, (decoding.least_side, decoding.least_side))
        return upright_rgb(image, decoding, _deep_colour(image, data))


def peak_of(data: bytes) -> float | None:
    """Return the brightest value of a deep image. An 8-bit one gives None, without being decoded."""
    with _opened(data) as image:
        pixels = _deep_grey(image) if image.mode.startswith(("I", "F")) else _deep_colour(image, data)
        return None if pixels is None else peak_count(pixels)


def upright_rgb(image: Image.Image, decoding: Decoding, deep: np.ndarray | None = None) -> Image.Image:
    """Obey the EXIF orientation, and convert to 8-bit sRGB. `deep` overrules the image's own pixels."""
    image.load()  # First, because Pillow turns a TIFF by itself as it loads, and then drops the tag.
    turn, profile = _TO_UPRIGHT.get(_orientation(image)), image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        deep = _deep_grey(image)
    picture = to_srgb(image if deep is None else from_array(deep, decoding), profile)
    if deep is not None and getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        picture = ImageOps.invert(picture)  # A TIFF whose zero is white. Pillow sees to that only at 8 bits.
    return picture if turn is None else picture.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[ImageFile.ImageFile]:
    """Read the header and check the size. Any failure inside the block counts as this file's."""
    if not data:
        raise UnreadableImageError("the file is empty")
    is_heic = data[4:12] in _HEIC_BRANDS and b"avif" not in data[12:40]
    try:
        image = Image.open(io.BytesIO(data), formats=_heic_formats() if is_heic else _FORMATS)
        if math.prod(image.size) > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's plug-ins has its own way to fail on a damaged file.
        raise UnreadableImageError(f"damaged image: {first_line(error)}") from error


@cache
def _heic_formats() -> list[str]:
    try:
        from pillow_heif import register_heif_opener
    except ImportError as error:
        raise UnreadableImageError(str(missing_extra("HEIC", "heic", "pillow-heif")).rstrip(".")) from error
    register_heif_opener()
    return ["HEIF"]


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF data says nothing about the pixels.
        return 1


def _deep_grey(image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _deep_colour(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """Return all 16 bits of a deep colour PNG or TIFF, or None for any other image.

    Pillow keeps only the high byte, which leaves 12-bit data 16 shades. Reading the file again in the other
    byte order gives the low one.
    """
    layouts = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    raw_mode = str(layouts[0][0]) if layouts and layouts[0] else ""
    if image.format not in ("PNG", "TIFF") or raw_mode[:-1] not in ("RGB;16", "RGBA;16", "RGBX;16", "LA;16"):
        return None

    def read_as(mode: str) -> np.ndarray:
        again = Image.open(io.BytesIO(data), formats=[str(image.format)])
        again.tile = [
            tile._replace(args=(mode, *layout[1:]) if isinstance(tile.args, tuple) else mode)
            for tile, layout in zip(again.tile, layouts, strict=True)
        ]
        return np.asarray(again)

    if raw_mode == "LA;16B":  # Grey and opacity are four bytes, which pass as RGBA.
        return read_as("RGBA").view(">u2").astype(np.uint16)
    low = read_as(raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]])
    return np.asarray(np.asarray(image).astype(np.uint16) << 8 | low)
