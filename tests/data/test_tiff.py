"""TIFFs of every layout give the picture that was written, and whatever is not used is said once."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import COLOURS, encode, ok, picture
from PIL import Image

from rlle.data.images.decoding import decode, peak_of
from rlle.data.images.pixels import Decoding
from rlle.errors import UnreadableImageError

PHOTO = np.asarray(picture(COLOURS["red"], np.random.default_rng(0)))
BANDS = np.concatenate([PHOTO, 255 - PHOTO, PHOTO // 2], axis=2)
WHITE = {"uint8": 255, "uint16": 65535, "int16": 4095, "uint32": 4095, "int32": 4095, "float16": 1, "float64": 1}


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def pixels(data, bit_depth=None):
    return np.asarray(decode(data, Decoding(bit_depth=bit_depth, said={}), "a.tif")).astype(int)


def grey(band):
    return np.repeat(band[..., None], 3, axis=2)


@pytest.mark.parametrize("kind", WHITE)
@pytest.mark.parametrize("layout", ["separate", "contig"])
@pytest.mark.parametrize("count", [2, 3, 4, 9])
def test_bands_of_any_layout_and_type(kind, layout, count, caplog):
    values = BANDS[..., :count] * (WHITE[kind] / 255)
    stored = (values if WHITE[kind] == 1 else values.round()).astype(kind)
    stored = np.moveaxis(stored, 2, 0) if layout == "separate" else stored
    options = {"photometric": "minisblack", "planarconfig": layout, "extrasamples": ["unspecified"] * (count - 1)}
    found = pixels(tiff(stored, compression="zlib", **options), 12 if WHITE[kind] == 4095 else None)
    np.testing.assert_array_equal(found, grey(PHOTO[..., 0]) if count == 2 else PHOTO)
    assert f"a.tif has {count} bands" in caplog.text if count != 3 else not caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"bigtiff": True},
        {"bigtiff": True, "byteorder": ">"},
        {"compression": "zstd", "tile": (16, 16)},
        {"compression": "lerc"},
        {"compression": "png"},
        {"compression": "lzw", "predictor": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["separate", "contig"])
def test_rgb_in_any_container(options, layout, caplog):
    stored = np.moveaxis(PHOTO, 2, 0) if layout == "separate" else PHOTO
    np.testing.assert_array_equal(pixels(tiff(stored, photometric="rgb", planarconfig=layout, **options)), PHOTO)
    assert not caplog.text


@pytest.mark.parametrize("kind", ["uint8", "uint16"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("extra", ["assocalpha", "unassalpha"])
def test_opacity_is_put_on_white(kind, channels, extra, caplog):
    colours, opacity = PHOTO[..., :channels] / 255, (PHOTO[..., 2:] / np.median(PHOTO[..., 2])).clip(0, 1)
    stored = np.concatenate([colours * opacity if extra == "assocalpha" else colours, opacity], axis=2)
    options = {"photometric": "rgb" if channels == 3 else "minisblack", "extrasamples": [extra]}
    found = pixels(tiff((stored * WHITE[kind]).round().astype(kind), **options))
    np.testing.assert_allclose(found, np.broadcast_to(255 * (colours * opacity + 1 - opacity), PHOTO.shape), atol=1.5)
    assert not caplog.text


def test_infrared_beside_rgb_is_named_and_has_no_say_in_the_bit_depth(caplog):
    stored = np.dstack([PHOTO.astype(np.uint16) * 4, np.full(PHOTO.shape[:2], 60_000, np.uint16)])
    data = tiff(stored, photometric="rgb", extrasamples=["unspecified"])
    assert 3.8 * PHOTO.max() <= peak_of(data) <= 4 * int(PHOTO.max())
    np.testing.assert_allclose(pixels(data, 10), PHOTO, atol=1)
    assert "has 4 bands" in caplog.text and "first three" in caplog.text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["uint8", "uint16", "float64"])
def test_infrared_that_tifffile_tags_as_opacity_is_none(kind, caplog):
    stored = np.dstack([PHOTO, PHOTO[..., 0] // 2]) * (WHITE[kind] / 255)
    np.testing.assert_array_equal(pixels(tiff(stored.astype(kind))), PHOTO)
    assert "has 4 bands" in caplog.text


@pytest.mark.parametrize("container", ["imagej", "ome"])
def test_a_page_for_each_channel_is_one_picture(container, caplog):
    options = {container: True, "metadata": {"axes": "CYX"}, "photometric": "minisblack"}
    np.testing.assert_array_equal(pixels(tiff(np.moveaxis(PHOTO, 2, 0), **options)), PHOTO)
    assert not caplog.text


@pytest.mark.parametrize(("kind", "mark"), [("uint16", "65535"), ("int16", "-9999"), ("float32", "nan")])
def test_pixels_without_data_are_black_and_have_no_say_in_the_bit_depth(kind, mark):
    expected = PHOTO[..., 0].copy()
    expected[:8] = 0
    stored = (expected * (4095 / 255)).round().astype(kind)
    peak = stored.max()
    stored[:8] = float(mark)
    data = tiff(stored, extratags=[("GDAL_NODATA", "s", 0, mark)])
    assert 0.9 * peak <= peak_of(data) <= peak
    np.testing.assert_array_equal(pixels(data, 12), grey(expected))


@pytest.mark.parametrize("models_depth", [None, 16])
def test_a_file_of_12_bits_is_white_at_4095(models_depth):
    stored = (PHOTO[..., 0] * (4095 / 255)).round().astype(np.uint16)
    np.testing.assert_array_equal(pixels(tiff(stored, bitspersample=12), models_depth), grey(PHOTO[..., 0]))


@pytest.mark.parametrize(("stuck", "peak"), [(1, 4000), (16, 4000), (17, 65535)])
def test_a_few_stuck_pixels_are_not_the_peak(stuck, peak):
    stored = np.full((200, 200), 4000, np.uint16)
    stored[7, :stuck] = 65535
    assert peak_of(tiff(stored)) == peak_of(encode(Image.fromarray(stored), "PNG")) == peak


@pytest.mark.filterwarnings("ignore")
def test_an_array_of_five_bands_that_was_saved_without_a_layout(caplog):
    np.testing.assert_array_equal(pixels(tiff(BANDS[..., :5])), PHOTO)
    assert "has 5 bands" in caplog.text and "pages" not in caplog.text


@pytest.mark.parametrize("mode", ["1", "P", "CMYK"])
def test_other_colour_spaces_give_pillows_picture(mode):
    image = Image.fromarray(PHOTO).convert(mode)
    data = encode(image, "TIFF", compression="group4" if mode == "1" else "tiff_lzw")
    np.testing.assert_array_equal(pixels(data), image.convert("RGB"))


@pytest.mark.parametrize("kind", ["uint8", "uint16"])
def test_thumbnails_and_overviews_are_no_pages(kind, caplog):
    stored, file = PHOTO.astype(kind) * (WHITE[kind] // 255), io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for step in (8, 1, 2):
            writer.write(stored[::step, ::step], photometric="rgb", subfiletype=int(step > 1))
    np.testing.assert_array_equal(pixels(file.getvalue()), PHOTO)
    assert not caplog.text


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_further_frames_are_named(kind, caplog):
    first, second = (Image.fromarray(band) for band in (PHOTO[..., 0], 255 - PHOTO[..., 0]))
    pixels(encode(first, kind, lossless=True))
    assert not caplog.text
    found = pixels(encode(first, kind, save_all=True, append_images=[second], lossless=True))
    np.testing.assert_array_equal(found, grey(PHOTO[..., 0]))
    assert "a.tif has several frames" in caplog.text


def test_a_photos_preview_is_no_frame(caplog):
    photo = Image.fromarray(PHOTO)
    assert pixels(encode(photo, "MPO", save_all=True, append_images=[photo.reduce(2)])).shape == PHOTO.shape
    assert not caplog.text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff(np.ones((4, 4), np.complex64)), "of type complex64"),
        (tiff(np.full((4, 4), -1000, np.int16)), "negative"),
        (tiff(np.ones((4, 4), np.uint16), photometric="cfa"), "can't read: CFA, 1 samples of 16 bits"),
        (tiff(np.ones((30, 30, 20), np.uint16)), "one picture of 20 bands or 30 pages"),
        (bytes(128) + b"DICM", "does not read DICOM files"),
    ],
    ids=["complex", "signed", "mosaic", "spectra", "dicom"],
)
def test_a_refusal_names_its_cause(data, cause):
    with pytest.raises(UnreadableImageError, match=cause):
        pixels(data)


def test_a_command_says_once_what_it_drops(task, model):
    shutil.copytree(task.test, "d")
    for file in Path("d").glob("*/*.png"):
        colours = np.asarray(Image.open(file))
        file.write_bytes(tiff(np.dstack([colours, colours]), photometric="minisblack", planarconfig="contig"))
    flags = ["--repulsion", "patches", "--mode", "joint", "--epochs", 2, "--head-steps", 5]
    assert ok(*task.without_data, "--data", "d", *flags).err.count("has 6 bands") == 1
    banded, plain = (ok("score", source, "--model", model) for source in ("d", task.test))
    assert banded.err.count("has 6 bands") == 1
    assert [row["total"] for row in banded.rows] == [row["total"] for row in plain.rows]
