"""From any pixel type and colour space to 8-bit sRGB."""

import io
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from rlle.errors import UnreadableImageError
from rlle.runtime.events import log

BIT_DEPTHS = (8, 10, 12, 14, 16)
# Floats up to here are on the scale 0..1, with some overshoot from filtering. Larger ones are counts.
_LARGEST_UNIT_FLOAT = 2.0
_LARGEST_UNDERSHOOT = 0.1


@dataclass(frozen=True)
class Decoding:
    least_side: int | None = None
    """A JPEG may be decoded at reduced size, as long as both sides keep this many pixels."""
    bit_depth: int | None = None
    """How many bits of a deep image's values are in use. One number for all images keeps them comparable."""
    _warned: set[str] = field(default_factory=set, compare=False, repr=False)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


def peak_count(pixels: np.ndarray) -> float | None:
    """Return the brightest value of an image whose white depends on the bit depth; else None."""
    if pixels.dtype in (np.uint8, np.bool_):
        return None
    peak = float(colour_channels(pixels).max())
    return None if pixels.dtype.kind == "f" and not _LARGEST_UNIT_FLOAT < peak < np.inf else peak


def colour_channels(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., :-1] if pixels.shape[2:] in ((2,), (4,)) else pixels


def bit_depth_for(peak: float) -> int:
    return next((depth for depth in BIT_DEPTHS if peak < 2**depth), BIT_DEPTHS[-1])


def from_array(pixels: np.ndarray, decoding: Decoding) -> Image.Image:
    """Convert pixels [height, width] or [height, width, channels] to 8 bits, keeping their channels."""
    if pixels.dtype != np.uint8:
        white = _white(pixels, decoding)
        scaled = pixels.astype(np.float32) * np.float32(255 / white)
        if pixels.dtype == np.uint16 and colour_channels(pixels) is not pixels and pixels[..., -1].max() > white:
            scaled[..., -1] = pixels[..., -1] / 257  # Opacity fills all 16 bits, whatever the sensor did.
        pixels = scaled.round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _white(pixels: np.ndarray, decoding: Decoding) -> float:
    if not np.isfinite(pixels).all():
        raise UnreadableImageError("some of its pixels are NaN or infinite")
    peak = peak_count(pixels)
    white = 1 if peak is None else 2 ** (decoding.bit_depth or 16) - 1
    if pixels.min() < -_LARGEST_UNDERSHOOT * (peak or 1):
        raise UnreadableImageError("it has negative pixels; shift them so that black is 0")
    if peak is not None and peak > white:
        decoding.warn_once(f"Some images have values above {white}, which are read as white. See --bit-depth.")
    elif peak and decoding.bit_depth is None and bit_depth_for(peak) < 16:
        decoding.warn_once(
            "Some 16-bit images are very dark. If they hold 10- to 14-bit data, say so with --bit-depth."
        )
    return white


def shrunk(image: Image.Image, side: int) -> Image.Image:
    """Bring the short side down to `side`, if it is longer."""
    if (factor := side / min(image.size)) >= 1:
        return image
    return image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BICUBIC)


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
