"""How pictures are decoded, and their conversion from any colour space to sRGB."""

import io
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from rlle.runtime.events import log

HUGE_PIXELS = 64_000_000
TILE_PIXELS = 512 * 512
# A larger picture is not copied for PyTorch to resize: the copy holds the interpreter's lock, and stops every thread.
MOST_COPIED_PIXELS = 25_000_000

_warning = threading.Lock()

# Left, top, right and bottom.
Box = tuple[int, int, int, int]
# Upright 8-bit RGB, as its decoder gave it. An array is [height, width, 3].
Picture = Image.Image | np.ndarray


@dataclass(frozen=True)
class Decoding:
    least_side: int | None = None
    """A JPEG or a huge image may be decoded at reduced size, as long as both sides keep this many pixels."""
    bit_depth: int | None = None
    """How many bits of a deep image's values are in use. One number for all images keeps them comparable."""
    said: dict[str, str] | None = field(default=None, compare=False, repr=False)
    """The warnings so far, by topic. None gives no warnings, for a look at images that are decoded again later."""
    page: int | None = None
    """Which picture of a TIFF, from 0. With None, a file of several is unreadable, so that none is passed over."""

    def warn_once(self, topic: str, message: str) -> None:
        with _warning:
            if self.said is None or topic in self.said:
                return
            self.said[topic] = message
        log.warning("%s", message)


def size_of(picture: Picture) -> tuple[int, int]:
    """Return the width and the height."""
    return (picture.shape[1], picture.shape[0]) if isinstance(picture, np.ndarray) else picture.size


def as_image(picture: Picture) -> Image.Image:
    return Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture


def shrunk(image: Image.Image, side: int) -> Image.Image:
    """Bring the short side down to `side`, if it is longer."""
    if (factor := side / min(image.size)) >= 1:
        return image
    return image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BICUBIC)


def reduction(size: tuple[int, int], decoding: Decoding) -> int:
    """Return the factor by which each side of a huge image shrinks, or 1. No picture stays huge, however narrow.

    Args:
        size: The image's width and height.
        decoding: The short side that should remain.
    """
    pixels = math.prod(size)
    if pixels < HUGE_PIXELS:
        return 1
    wanted = math.isqrt(4 * pixels // HUGE_PIXELS)
    allowed = min(size) // decoding.least_side if decoding.least_side else 1
    needed = math.ceil(math.sqrt(pixels / HUGE_PIXELS))
    return max(min(wanted, allowed), needed)


def tiles(size: tuple[int, int], multiple: int = 1) -> Iterator[Box]:
    """Cover an image with boxes of about `TILE_PIXELS`, which span its width unless it is very wide.

    Args:
        size: The image's width and height.
        multiple: Every box starts at a multiple of this.
    """
    width, height = size
    across = min(width, max(1, TILE_PIXELS // multiple**2) * multiple)
    down = max(1, TILE_PIXELS // across // multiple) * multiple
    for top in range(0, height, down):
        for left in range(0, width, across):
            yield left, top, min(left + across, width), min(top + down, height)


def reduced_srgb(image: Image.Image, profile: bytes | None, decoding: Decoding) -> Image.Image:
    """Convert an image of up to 8 bits a channel to sRGB, and shrink it if it is huge.

    Args:
        image: The loaded image.
        profile: Its ICC profile.
        decoding: How far it may shrink.
    """
    needs_one_step = image.mode in ("L", "RGB") and not image.has_transparency_data
    if reduction(image.size, decoding) == 1 and (needs_one_step or math.prod(image.size) <= TILE_PIXELS):
        return to_srgb(image, profile)
    return srgb_by_tiles(image.size, image.crop, profile, decoding)


def srgb_by_tiles(
    size: tuple[int, int], cut: Callable[[Box], Image.Image], profile: bytes | None, decoding: Decoding
) -> Image.Image:
    """Convert and shrink tile by tile. Done at once, each step would take another copy of the whole image.

    Args:
        size: The image's width and height.
        cut: Returns a part of the image, at up to 8 bits a channel.
        profile: Its ICC profile.
        decoding: How far it may shrink.
    """
    factor = reduction(size, decoding)
    picture = Image.new("RGB", (math.ceil(size[0] / factor), math.ceil(size[1] / factor)))
    for box in tiles(size, factor):
        tile = to_srgb(cut(box), profile)
        picture.paste(tile.reduce(factor), (box[0] // factor, box[1] // factor))
    return picture


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Apply an embedded colour profile, and put what is transparent on white."""
    opacity = None
    if image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA", "La")
        image = image.convert("LA" if is_grey else "RGBA")
        image, opacity = image.convert("L" if is_grey else "RGB"), image.getchannel("A")
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if transform := profile and _transform(profile, image.mode):
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), opacity) if opacity else image


def is_srgb(profile: bytes | None, mode: str) -> bool:
    """Tell whether an image's values need no conversion, with this ICC `profile` and this `mode`."""
    return not profile or _transform(profile, mode) is None


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for sRGB itself, and for a profile that is damaged or meant for another mode."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "RGB" and (source.profile.profile_description or "").startswith("sRGB IEC"):
            return None
        # Without its one-pixel cache, a transform can serve several threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError):
        return None
