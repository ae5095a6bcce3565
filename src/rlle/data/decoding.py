"""The one decoder: from a file's bytes to the upright 8-bit RGB picture that a person would see."""

import io
import math
import warnings
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from rlle.errors import UnreadableImageError, first_line

MAX_PIXELS = 500_000_000

# Recognised by content, whatever the suffix. Pillow's other plug-ins are left out: one runs Ghostscript.
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000"]
IMAGE_SUFFIXES = frozenset((
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".bmp", ".dib", ".gif", ".tif", ".tiff",
    ".avif", ".heic", ".heif", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".j2k",
))  # fmt: skip

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow has only a process-wide limit, and its default refuses the photos of 200-megapixel phones.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", message=".*(EXIF|Truncated File Read)", module=r"PIL\.")


@dataclass(frozen=True)
class Decoding:
    least_side: int | None = None
    """A JPEG may be decoded at reduced size, as long as both sides keep this many pixels."""


def decode(data: bytes, decoding: Decoding) -> Image.Image:
    """Decode the first picture in `data`."""
    if not data:
        raise UnreadableImageError("the file is empty")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if math.prod(image.size) > MAX_PIXELS:
            raise Image.DecompressionBombError
        if decoding.least_side:
            image.draft(None, (decoding.least_side, decoding.least_side))
        return upright_rgb(image, decoding)
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's plug-ins has its own way to fail on a damaged file.
        raise UnreadableImageError(f"damaged image: {first_line(error)}") from error


def upright_rgb(image: Image.Image, decoding: Decoding) -> Image.Image:
    """Obey the EXIF orientation, and convert to 8-bit RGB."""
    image.load()  # First, because Pillow turns a TIFF by itself as it loads, and then drops the tag.
    turn = _TO_UPRIGHT.get(_orientation(image))
    picture = _to_rgb(image, decoding)
    return picture if turn is None else picture.transpose(turn)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF data says nothing about the pixels.
        return 1


def _to_rgb(image: Image.Image, decoding: Decoding) -> Image.Image:
    """Convert any of Pillow's modes. Deep pixels are scaled, not clipped, and transparency goes on white."""
    if image.mode.startswith(("I", "F")):
        return from_array(np.asarray(image), decoding)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def from_array(pixels: np.ndarray, decoding: Decoding) -> Image.Image:
    """Convert pixels [height, width] or [height, width, channels]: floats in 0..1, or 8- or 16-bit integers."""
    if pixels.dtype != np.uint8:
        white = 1.0 if pixels.dtype.kind in "fb" else 65535.0
        pixels = (pixels.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return _to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), decoding)
