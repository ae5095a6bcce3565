"""TIFF files. tifffile reads their layout, and every picture that is not an everyday one of 8 bits or fewer.

Pillow knows the colour spaces, but takes the first band of many layouts for the whole picture, and keeps only the
high byte of 16-bit colour.
"""

import io
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT, TiffFile

from rlle.data.images.pixels import tiles
from rlle.errors import UnreadableImageError

_MOST_BANDS_AS_WIDTH = 16
_LEAST_OPAQUE_SHARE = 0.01
_ORIENTATION_TAG, _NO_DATA_TAG = 274, 42113
_PLAIN_BANDS: dict[int, int] = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}
_FAX_COMPRESSIONS = (2, 3, 4)  # tifffile's names for these differ between its versions.
_USUAL_COMPRESSIONS = (
    COMPRESSION.NONE, COMPRESSION.PACKBITS, COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE,
    COMPRESSION.JPEG, COMPRESSION.OJPEG, *_FAX_COMPRESSIONS,
)  # fmt: skip
_OPACITIES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


@dataclass(frozen=True)
class Bands:
    """What is used of a picture's bands."""

    pixels: np.ndarray  # [height, width, channels]: grey or RGB, and then any opacity
    stored: int
    """How many bands the file has, apart from opacity."""
    used: int


def count_pages(file: bytes | Path, most: int | None = None) -> int:
    """Count a TIFF's pictures, up to `most`. A file that can't be read counts as one, and decoding says why."""
    with suppress(Exception), TiffFile(io.BytesIO(file) if isinstance(file, bytes) else file) as tiff:
        return max(1, len(list(islice(_pictures(tiff), most))))
    return 1


def _pictures(file: TiffFile) -> Iterator[tuple[int, int]]:
    """Yield the page and the plane of each picture. Thumbnails, masks and a pyramid's further levels are none."""
    if _array_shape(file):
        yield 0, 0
        return
    number = -1
    first = None
    try:
        for number, page in enumerate(file.pages):
            header = page.aspage()
            size = (header.imagewidth, header.imagelength)
            if not (header.is_reduced or header.is_mask or (first and _is_a_level(file, size, first))):
                first = first or size
                yield from ((number, plane) for plane in range(header.imagedepth))
    except Exception:  # A damaged page says nothing about those before it, and gets its own error.
        yield number + 1, 0


def _is_a_level(file: TiffFile, size: tuple[int, int], first: tuple[int, int]) -> bool:
    return size[0] < first[0] and any(level.keyframe.imagewidth == size[0] for level in file.series[0].levels[1:])


def _array_shape(file: TiffFile) -> tuple[int, ...]:
    """Return [height, width, bands] where several pages make one picture."""
    page = file.pages.first
    if (file.is_imagej or file.is_ome) and file.series[0].axes == "CYX":  # They write a page for each channel.
        channels, height, width = file.series[0].shape
        return height, width, channels
    # Given an array [height, width, 5] and no layout, tifffile writes a page for each row, and notes the shape.
    if not page.is_shaped or page.samplesperpixel > 1:
        return ()
    shape: tuple[int, ...] = file.series[0].shape
    if len(shape) != 3 or shape[2] >= min(shape[:2]):
        return ()
    if shape[2] > _MOST_BANDS_AS_WIDTH:
        raise UnreadableImageError(
            f"a TIFF of shape {list(shape)}, which may be one picture of {shape[2]} bands or {shape[0]} pages; "
            "save the bands to use as an RGB image"
        )
    return shape


class Tiff:
    """One picture of a file: the only one, or else that of this `page`, as `count_pages` counts them."""

    def __init__(self, data: bytes, page: int | None) -> None:
        self._file = TiffFile(io.BytesIO(data))
        self._array_shape = _array_shape(self._file)
        pictures = list(islice(_pictures(self._file), 2 if page is None else page + 1)) or [(0, 0)]
        if page is None and len(pictures) > 1:
            raise UnreadableImageError("a TIFF of several pages, whose name must end in .tif for all to be read")
        self.page_number, self._plane = pictures[page or 0]
        self._page = self._file.pages[self.page_number].aspage()

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height, as stored."""
        height, width = self._array_shape[:2] or (self._page.imagelength, self._page.imagewidth)
        return width, height

    @property
    def layout(self) -> str:
        page = self._page
        colours, compression = (getattr(tag, "name", tag) for tag in (page.photometric, page.compression))
        return f"{colours}, {page.samplesperpixel} samples of {page.bitspersample} bits, compression {compression}"

    @property
    def is_everyday(self) -> bool:
        """Whether it is one for Pillow: plain grey or RGB of up to 8 bits, or another colour space."""
        page = self._page
        if page.photometric not in _PLAIN_BANDS:
            return True
        others = page.samplesperpixel - _PLAIN_BANDS[page.photometric]
        is_interleaved = page.samplesperpixel == 1 or page.planarconfig == PLANARCONFIG.CONTIG
        is_flat = page.imagedepth == 1 and not self._array_shape
        has_bytes = page.sampleformat == SAMPLEFORMAT.UINT and page.bitspersample in (1, 2, 4, 8)
        is_usual_file = page.compression in _USUAL_COMPRESSIONS and not self._file.is_bigtiff
        return others == 0 and is_interleaved and is_flat and has_bytes and is_usual_file

    @property
    def orientation(self) -> int:
        return int(self._page.tags.valueof(_ORIENTATION_TAG, 1))

    @property
    def profile(self) -> bytes | None:
        return self._page.iccprofile or None

    @property
    def bit_depth(self) -> int | None:
        """That of a file which packs its samples into more than 8 bits and fewer than 16."""
        bits: int = self._page.bitspersample
        return bits if bits in range(9, 16) else None

    @property
    def zero_is_white(self) -> bool:
        return bool(self._page.photometric == PHOTOMETRIC.MINISWHITE)

    @property
    def stored_bytes(self) -> int:
        """The memory that decoding takes: the samples, the strip or tile being unpacked, and any copies."""
        page = self._page
        pixels = math.prod(self.size)
        if self.is_everyday:
            copies = 1 if self.orientation == 1 else 2
            is_one_byte = page.samplesperpixel == 1 and page.bitspersample in range(1, 9)
            chunk = math.prod(page.chunks) * int(np.max(page.bitspersample)) // 8
            unpacked = 0 if page.compression == COMPRESSION.NONE else 2 * chunk
            return copies * pixels * (1 if is_one_byte else 4) + unpacked
        stored = self._file.series[0] if self._array_shape else page
        sample_bytes = stored.dtype.itemsize if stored.dtype else 1
        picked = 0 if stored.size in (pixels, 3 * pixels) or self._is_rgba else 4 * sample_bytes
        rescaled = stored.nbytes if page.bitspersample in range(2, 8) else 0
        unpacked = 0 if page.is_final else 2 * math.prod(page.chunks) * sample_bytes
        return int(stored.nbytes + unpacked + rescaled + pixels * picked)

    @property
    def _is_rgba(self) -> bool:
        page = self._page
        return page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4 and self._opacity_band() is not None

    @property
    def _is_premultiplied(self) -> bool:
        return EXTRASAMPLE.ASSOCALPHA in self._page.extrasamples

    def bands(self) -> Bands:
        """Take three or more bands for red, green and blue, and else the first for grey."""
        samples = self._without_gaps(self._samples())
        opacity = self._opacity_band()
        if opacity is not None and not self._is_premultiplied and not _is_opacity(samples[..., opacity]):
            opacity = None
        colours = [band for band in range(samples.shape[2]) if band != opacity]
        used = colours[:3] if len(colours) >= 3 else colours[:1]
        kept = used if opacity is None else [*used, opacity]
        pixels = samples if len(kept) == samples.shape[2] else samples[..., kept]
        if opacity is not None and self._is_premultiplied:
            for left, top, right, bottom in tiles(self.size):
                tile = pixels[top:bottom, left:right]
                tile[:] = _without_premultiplication(tile)
        return Bands(pixels, len(colours), len(used))

    def _without_gaps(self, samples: np.ndarray) -> np.ndarray:
        """Make black what GDAL marks as holding no data. That value would pass for the brightest, or for a fault."""
        mark = self._page.tags.valueof(_NO_DATA_TAG)
        if mark is None or samples.dtype == np.uint8:
            return samples
        for left, top, right, bottom in tiles(self.size):
            tile = samples[top:bottom, left:right]
            tile[np.isnan(tile) if math.isnan(float(mark)) else tile == float(mark)] = 0
        return samples

    def _opacity_band(self) -> int | None:
        page = self._page
        if page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4 and not page.extrasamples:
            return 3  # Old programs write RGBA without the tag.
        first_extra = page.samplesperpixel - len(page.extrasamples)
        return next((first_extra + at for at, kind in enumerate(page.extrasamples) if kind in _OPACITIES), None)

    def _samples(self) -> np.ndarray:
        """Return [height, width, samples]."""
        stored = self._file.series[0] if self._array_shape else self._page
        if stored.dtype is None or stored.dtype.kind not in "buif":
            raise UnreadableImageError(f"a TIFF whose samples are no brightness: they are of type {stored.dtype}")
        if self._array_shape:
            samples: np.ndarray = stored.asarray(maxworkers=1)
            samples = np.moveaxis(samples, 0, -1) if stored.axes == "CYX" else samples
        else:
            # [separate samples, depth, height, width, interleaved samples], of which one kind of samples has length 1.
            planes = stored.asarray(squeeze=False, maxworkers=1)[:, self._plane]
            samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        if samples.dtype == np.int8 and samples.min() >= 0:
            return samples.view(np.uint8)
        if samples.dtype == np.uint8 and self._page.bitspersample in range(2, 8):
            white = 2**self._page.bitspersample - 1
            shades = np.rint(np.arange(white + 1) * (255 / white)).astype(np.uint8)
            samples = shades[samples]
        return samples


def _is_opacity(band: np.ndarray) -> bool:
    """tifffile tags any fourth band as opacity, infrared too. Real opacity is full on some of what it shows."""
    highest = band.max()
    if not highest:
        return True
    is_fraction = band.dtype.kind in "bf"
    # A full integer has all the bits of some depth set, as 255 and 4095 have.
    is_full = highest == 1 if is_fraction else highest >= 255 and int(highest) & (int(highest) + 1) == 0
    full_pixels = np.count_nonzero(band == highest)
    return bool(is_full and full_pixels >= _LEAST_OPAQUE_SHARE * np.count_nonzero(band))


def _without_premultiplication(pixels: np.ndarray) -> np.ndarray:
    opaque = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "ui" else 1.0
    opacity = pixels[..., -1:].astype(np.float32) / opaque
    colours = np.divide(pixels[..., :-1], opacity, out=np.zeros(pixels[..., :-1].shape, np.float32), where=opacity > 0)
    if pixels.dtype.kind in "ui":
        colours = colours.round().clip(0, opaque)
    return np.concatenate([colours.astype(pixels.dtype), pixels[..., -1:]], axis=-1)
