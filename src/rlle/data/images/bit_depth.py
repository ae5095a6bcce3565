"""Images with more than 8 bits a channel, and their conversion to 8 bits."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from rlle.data.images.pixels import Box, Decoding, srgb_by_tiles, tiles
from rlle.errors import UnreadableImageError

BIT_DEPTHS = (8, 10, 12, 14, 16)
# Floats up to here are on the scale 0..1, with some overshoot from filtering. Larger ones are counts.
_LARGEST_UNIT_FLOAT = 2.0
_LARGEST_UNDERSHOOT = 0.1
_PNG_BIT_DEPTH_AT = 24
# Up to this many values of an image, and a thousandth of them, may be stuck pixels of the sensor.
_MOST_STUCK_VALUES = 16


@dataclass(frozen=True)
class Raster:
    """Decoded pixels of any depth, which are read tile by tile, so that they are never copied whole."""

    pixels: np.ndarray | Image.Image  # An array is [height, width] or [height, width, channels].

    @property
    def size(self) -> tuple[int, int]:
        if isinstance(self.pixels, Image.Image):
            return self.pixels.size
        return self.pixels.shape[1], self.pixels.shape[0]

    def peak(self) -> float | None:
        """Return the brightest value but for a few, if white depends on the bit depth."""
        if peak_count(_extremes(self._tiles())) is None:
            return None
        brightest = np.concatenate([_largest(colour_channels(tile), _MOST_STUCK_VALUES + 1) for tile in self._tiles()])
        stuck = min(_MOST_STUCK_VALUES, math.prod(self.size) // 1000)
        return float(_largest(brightest, stuck + 1).min())

    def srgb(self, profile: bytes | None, decoding: Decoding) -> Image.Image:
        """Convert to 8-bit sRGB.

        Args:
            profile: The image's ICC profile.
            decoding: The bit depth, and how far a huge image may shrink.
        """
        has_bytes = not isinstance(self.pixels, Image.Image) and self.pixels.dtype == np.uint8
        scale = None if has_bytes else _scale(_extremes(self._tiles()), decoding)
        return srgb_by_tiles(self.size, lambda box: _scaled(self._cut(box), scale), profile, decoding)

    def _tiles(self) -> Iterator[np.ndarray]:
        return map(self._cut, tiles(self.size))

    def _cut(self, box: Box) -> np.ndarray:
        if isinstance(self.pixels, Image.Image):
            tile = np.asarray(self.pixels.crop(box))
            return tile.astype(tile.dtype.newbyteorder("="), copy=False)
        left, top, right, bottom = box
        return self.pixels[top:bottom, left:right]


def deep_pixels(image: Image.Image, data: bytes | None) -> Raster | None:
    """Return all the bits of an image that has more than 8 a channel; None for any other.

    Args:
        image: The opened image.
        data: Its file, if that is at hand.
    """
    if image.mode.startswith(("I", "F")):
        image.load()
        return Raster(image)
    # Of 16-bit colour Pillow keeps only the high byte, which would leave 12-bit data with 16 shades.
    if data is not None and is_deep_colour_png(image, data):
        from imagecodecs import png_decode

        return Raster(np.asarray(png_decode(data)))
    return None


def is_deep(image: Image.Image, data: bytes) -> bool:
    return image.mode.startswith(("I", "F")) or is_deep_colour_png(image, data)


def is_deep_colour_png(image: Image.Image, data: bytes) -> bool:
    return image.format == "PNG" and image.mode in ("RGB", "RGBA") and data[_PNG_BIT_DEPTH_AT] == 16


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
    return _scaled(pixels, None if pixels.dtype == np.uint8 else _scale(_extremes([pixels]), decoding))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    first = max(0, values.size - count)
    return np.partition(values, first, axis=None)[first:]


def _extremes(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Return a tiny image, [2, parts] or [2, parts, channels], with the least and greatest values of each part."""
    # Rows first: NumPy is many times slower over both axes at once.
    return np.stack([(part.min(0).min(0), part.max(0).max(0)) for part in parts], axis=1)


def _scale(extremes: np.ndarray, decoding: Decoding) -> np.ndarray:
    """Return the factors [channels] that bring white to 255."""
    white = _white(extremes, decoding)
    scale = np.full(extremes.shape[2:] or 1, 255 / white, np.float32)
    has_opacity = colour_channels(extremes) is not extremes
    if extremes.dtype == np.uint16 and has_opacity and extremes[..., -1].max() > white:
        scale[-1] = 1 / 257  # Opacity fills all 16 bits, whatever the sensor did.
    return scale


def _scaled(pixels: np.ndarray, scale: np.ndarray | None) -> Image.Image:
    if scale is not None:
        values = pixels.astype(np.float32)
        values *= scale
        pixels = values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _white(pixels: np.ndarray, decoding: Decoding) -> float:
    if not np.isfinite(pixels).all():
        raise UnreadableImageError("some of its pixels are NaN or infinite")
    peak = peak_count(pixels)
    white = 1 if peak is None else 2 ** (decoding.bit_depth or 16) - 1
    if pixels.min() < -_LARGEST_UNDERSHOOT * (peak or 1):
        raise UnreadableImageError("it has negative pixels; shift them so that black is 0")
    if peak is not None and peak > white:
        decoding.warn_once(
            "bright", f"Some images have values above {white}, which are read as white. See --bit-depth."
        )
    elif peak and decoding.bit_depth is None and bit_depth_for(peak) < 16:
        decoding.warn_once(
            "dark", "Some 16-bit images are very dark. If they hold 10- to 14-bit data, say so with --bit-depth."
        )
    return white
