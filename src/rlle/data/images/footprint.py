"""How much memory it takes to decode an image, judged from its header. `benchmarks/decoding.py` checks the figures."""

import math
from dataclasses import dataclass

from PIL import ImageFile

from rlle.data.images.bit_depth import is_deep_colour_png
from rlle.data.images.pixels import MOST_COPIED_PIXELS, TILE_PIXELS, Decoding, reduction
from rlle.errors import UnreadableImageError

MAX_PIXELS = 300_000_000
MAX_MEMORY = 1_400_000_000

# Bytes a pixel that these decoders hold beside Pillow's own copy of the picture.
_DECODER_BYTES = {"WEBP": 13, "AVIF": 14, "HEIF": 18, "GIF": 2}
_JPEG_2000_BYTES_A_BAND = 7
_DECODERS_IN_PYTHON = ("bmp_rle", "ppm", "ppm_plain")  # They make two copies.
# An RGB picture, and the copies that turn it or resize it.
_PICTURE_BYTES = 4
_PILLOW_COPY_BYTES = 5
_TORCH_COPY_BYTES = 10
# Converting a tile to sRGB, through floats if it is deep.
_TILE_BYTES = 48
# Pillow has a pointer for each row, decoders buffer whole rows, and resizing has weights for each row and column.
_EDGE_BYTES = 64
_START_OF_SCAN = b"\xff\xda"


@dataclass(frozen=True)
class Footprint:
    size: tuple[int, int]
    """The width and the height in the file."""
    memory: int
    """The most bytes in use at once, from the file's bytes to the backbone's input."""

    @property
    def pixels(self) -> int:
        return math.prod(self.size)

    def check(self, max_pixels: int = MAX_PIXELS, max_memory: int = MAX_MEMORY) -> None:
        """Raise `UnreadableImageError` for an image that is too large.

        Args:
            max_pixels: The most pixels that it may have.
            max_memory: The most bytes that decoding it may take.
        """
        width, height = self.size
        if self.pixels > max_pixels:
            raise UnreadableImageError(f"over the limit of {max_pixels / 1e6:g} megapixels: {width} x {height}")
        if self.memory > max_memory:
            raise UnreadableImageError(
                f"too large to decode: {width} x {height} pixels of this kind take {self.memory / 1e9:.2f} GB, "
                f"over the limit of {max_memory / 1e9:.2g} GB"
            )


def drafted(image: ImageFile.ImageFile, data: bytes, decoding: Decoding) -> Footprint:
    """Tell a JPEG to load at reduced size, and return the footprint of any image that Pillow has opened.

    Args:
        image: The image, of which only the header is read.
        data: Its file.
        decoding: How far it may be reduced.
    """
    size = image.size
    coefficients = _jpeg_coefficient_bytes(image, data)
    if decoding.least_side:
        image.draft(None, (decoding.least_side, decoding.least_side))
    stored = coefficients + math.prod(image.size) * _stored_bytes_a_pixel(image, data)
    if image.format in _DECODER_BYTES:
        stored += 2 * len(data)  # They copy the file.
    return Footprint(size, peak_memory(image.size, stored, decoding))


def peak_memory(size: tuple[int, int], stored: int, decoding: Decoding) -> int:
    """Add what follows the decoder to the bytes that it takes.

    Args:
        size: The width and the height that the decoder gives.
        stored: The decoder's bytes, with its result. They are freed once the RGB picture is made.
        decoding: How far that picture may be reduced.
    """
    pixels = math.prod(size)
    kept = pixels // reduction(size, decoding) ** 2
    converting = stored + _TILE_BYTES * min(pixels, TILE_PIXELS)
    resizing = kept * (_TORCH_COPY_BYTES if kept <= MOST_COPIED_PIXELS else _PILLOW_COPY_BYTES)
    return _PICTURE_BYTES * kept + max(converting, resizing) + _EDGE_BYTES * sum(size)


def _stored_bytes_a_pixel(image: ImageFile.ImageFile, data: bytes) -> int:
    if is_deep_colour_png(image, data):
        return 8 if image.has_transparency_data else 6
    own = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    if image.format == "JPEG2000":
        return own + _JPEG_2000_BYTES_A_BAND * len(image.getbands())
    is_animated_png = image.format == "PNG" and getattr(image, "is_animated", False)
    if is_animated_png or any(tile.codec_name in _DECODERS_IN_PYTHON for tile in image.tile):
        return 3 * own
    return own + _DECODER_BYTES.get(image.format or "", 0)


def _jpeg_coefficient_bytes(image: ImageFile.ImageFile, data: bytes) -> int:
    """A JPEG of several scans is held whole, at two bytes a sample, even if it is decoded at reduced size."""
    if image.format not in ("JPEG", "MPO") or image.fp is None:
        return 0
    samplings: list[int] = [across * down for _, across, down, _ in getattr(image, "layer", ())]
    # Pillow has read up to the end of the first scan's header, whose length tells how many bands the scan has.
    scan_has_all_bands = data.startswith(_START_OF_SCAN, image.fp.tell() - 8 - 2 * len(samplings))
    if scan_has_all_bands and not image.info.get("progressive"):
        return 0
    return 2 * math.prod(image.size) * sum(samplings) // max(samplings)
