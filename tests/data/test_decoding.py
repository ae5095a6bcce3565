import io
import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import COLOURS, encode, ok, picture, png_bytes, run, write_classes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from torchvision import transforms

import rlle
from rlle.data.images.decoding import decode, footprint_of, peak_of
from rlle.data.images.pixels import Decoding
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.opening import open_source
from rlle.errors import UnreadableImageError

SHARED = Path(__file__).parents[3] / "shared"
PHOTO = picture(COLOURS["red"], np.random.default_rng(0))

# How each EXIF orientation stores an upright picture, from the standard's table of rows and columns.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def pixels(data, **options):
    image = decode(data, Decoding(**options))
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@given(st.sampled_from(["PNG", "TIFF", "WEBP"]), st.integers(1, 8), st.booleans(), st.data())
def test_any_lossless_file_gives_the_upright_picture_on_white(kind, orientation, sixteen_bits, data):
    channels = data.draw(st.sampled_from([3, 4] if kind == "WEBP" else [1, 2, 3, 4]))
    shape = (data.draw(st.integers(1, 30)), data.draw(st.integers(1, 30)), channels)
    values = np.random.default_rng(data.draw(st.integers(0, 9))).integers(0, 256, shape, dtype=np.uint8)
    if kind == "TIFF":  # A band that is almost nowhere full would be infrared.
        values[::4, :, -1] = 255
    opacity = values[..., -1:] / 255 if channels in (2, 4) else 1
    expected = np.broadcast_to(
        values[..., : 1 if channels < 3 else 3] * opacity + 255 * (1 - opacity), (*values.shape[:2], 3)
    )
    stored = STORED[orientation](values[..., 0] if channels == 1 else values)
    if channels == 1 and sixteen_bits:
        stored = stored.astype(np.uint16) * 257
    data = encode(Image.fromarray(np.ascontiguousarray(stored)), kind, exif=oriented(orientation), lossless=True)
    np.testing.assert_allclose(pixels(data), expected, atol=1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"])
def test_a_damaged_file_gives_a_picture_or_an_error_and_never_a_crash(kind):
    rng, whole = np.random.default_rng(0), encode(PHOTO, kind)
    with pytest.raises(UnreadableImageError):
        decode(whole[: len(whole) // 2], Decoding())
    refused = 0
    for _ in range(60):
        data = bytearray(whole)
        for at in rng.integers(0, 40, 2):
            data[at] ^= 1 << rng.integers(8)
        try:
            assert decode(bytes(data), Decoding()).mode == "RGB"
        except UnreadableImageError:
            refused += 1
    assert refused


def linear_rgb_profile():
    """sRGB's primaries with a gamma of 1, made by pointing its tone curves at an identity curve."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag in (b"rTRC", b"gTRC", b"bTRC"):
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        profile[start : start + 12] = b"curv" + bytes(8)
    return bytes(profile)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_an_embedded_profile_is_applied(mode):
    linear = np.array([64, 128, 200]) / 255
    image = Image.new("RGB", (4, 4), (64, 128, 200))
    data = encode(image.quantize() if mode == "P" else image.convert(mode), icc_profile=linear_rgb_profile())
    np.testing.assert_allclose(pixels(data)[0, 0], 255 * (1.055 * linear ** (1 / 2.4) - 0.055), atol=1.5)


def test_a_damaged_profile_is_ignored():
    np.testing.assert_array_equal(pixels(encode(PHOTO, icc_profile=b"nonsense")), PHOTO)


def test_cmyk_and_a_transparent_palette_entry():
    np.testing.assert_allclose(
        pixels(encode(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG"))[0, 0], [0, 255, 255], atol=2
    )
    assert (pixels(encode(Image.new("P", (4, 4), 0), transparency=0)) == 255).all()


def test_heic_is_read_upright_or_names_its_extra(monkeypatch):
    pytest.importorskip("pillow_heif").register_heif_opener()  # To write the file.
    data = encode(
        PHOTO.transpose(Image.Transpose.ROTATE_90), "HEIF", exif=oriented(6).tobytes(), quality=100, chroma=444
    )
    assert np.abs(pixels(data) - PHOTO).mean() < 2
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImageError, match="pip install pillow-heif"):
        decode(data, Decoding())


def deep(image, depth):
    return (np.asarray(image) * ((2**depth - 1) / 255)).round().astype(np.uint16)


def deep_png(image, depth):
    rows = [row.astype(">u2").tobytes() for row in deep(image, depth)]
    return png_bytes(*image.size, 16, {"L": 0, "LA": 4, "RGB": 2, "RGBA": 6}[image.mode], rows)


@pytest.mark.parametrize("depth", [10, 12, 14, 16])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_deep_images_lose_nothing(depth, mode):
    image = PHOTO.convert(mode)
    np.testing.assert_array_equal(pixels(deep_png(image, depth), bit_depth=depth), image.convert("RGB"))


@pytest.mark.parametrize("order", "<>")
def test_deep_colour_tiff_in_either_byte_order(order):
    body = deep(PHOTO, 12).astype(f"{order}u2").tobytes()
    tags = {256: PHOTO.width, 257: PHOTO.height, 258: 16, 262: 2, 273: 8, 277: 3, 279: len(body)}
    directory = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    data = header + body + struct.pack(f"{order}H", len(tags)) + directory + bytes(4)
    np.testing.assert_array_equal(pixels(data, bit_depth=12), PHOTO)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {"compression": "lzw", "predictor": True}),
        ("RGB", {"compression": "zlib", "tile": (16, 16)}),
        ("RGB", {"planarconfig": "separate"}),
        ("RGBA", {"extrasamples": ["unassalpha"]}),
        ("RGBA", {"extrasamples": ["unspecified"]}),
    ],
)
def test_deep_colour_tiff_in_its_usual_layouts(mode, options, orientation):
    stored, file = STORED[orientation](deep(PHOTO.convert(mode), 12)), io.BytesIO()
    if options.get("extrasamples") == ["unspecified"]:
        stored[..., 3] = 0  # It is no opacity.
    planes = np.moveaxis(stored, 2, 0) if "planarconfig" in options else stored
    tifffile.imwrite(file, planes, photometric="rgb", extratags=[(274, "H", 1, orientation)], **options)
    np.testing.assert_array_equal(pixels(file.getvalue(), bit_depth=12), PHOTO)


def test_a_deep_tiff_whose_zero_is_white():
    data = bytearray(encode(Image.fromarray(np.full((2, 2), 20 * 257, np.uint16)), "TIFF"))
    data[data.index(struct.pack("<HHI", 262, 3, 1)) + 8] = 0
    assert (pixels(bytes(data)) == 235).all()


def test_a_data_sets_bit_depth_is_found_once_and_keeps_dark_images_dark(task):
    for path in write_classes(Path("deep"), {"red": 15, "blue": 15}, 0).glob("*/*.png"):
        path.write_bytes(deep_png(Image.open(path), 12))
    assert "12-bit" in ok(*task.without_data, "--data", "deep").err
    assert rlle.info()["preprocessing"]["bit_depth"] == 12
    dark = PHOTO.point(lambda value: value // 5)
    Path("dark16.png").write_bytes(deep_png(dark, 12))
    dark.save("dark8.png")
    first, second = ok("score", "dark16.png", "dark8.png").rows
    assert first["total"] == pytest.approx(second["total"], rel=1e-4)
    assert torch.equal(rlle.load().preprocess("dark16.png"), rlle.load().preprocess(dark))
    Path("full.png").write_bytes(deep_png(PHOTO, 16))
    assert ok("score", "full.png", "full.png").err.count("above 4095") == 1


def test_a_model_that_met_no_deep_image_asks_for_the_depth(model):
    Path("deep.png").write_bytes(deep_png(PHOTO, 12))
    PHOTO.save("plain.png")
    assert "--bit-depth" in ok("score", "deep.png", "--model", model).err
    first, second = ok("score", "deep.png", "plain.png", "--model", model, "--bit-depth", 12).rows
    assert first["total"] == pytest.approx(second["total"], rel=1e-4)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-1.0, "negative")])
def test_floats_that_are_no_brightness_are_refused(value, message):
    with pytest.raises(UnreadableImageError, match=message):
        pixels(encode(Image.fromarray(np.array([[0.5, value]], np.float32)), "TIFF"))


@pytest.mark.parametrize("side", [18_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(UnreadableImageError, match="300 megapixels"):
        pixels(png_bytes(side, side, 8, 0, [b""]))


def test_a_200_megapixel_photo_is_read_at_reduced_size():
    data = bytearray(encode(Image.new("L", (16, 16), 128), "JPEG"))
    frame = data.index(b"\xff\xc0")
    data[frame + 5 : frame + 9] = struct.pack(">HH", 12_240, 16_320)
    assert decode(bytes(data), Decoding(least_side=448)).size == (2040, 1530)


@pytest.mark.parametrize(
    ("kind", "options"), [("JPEG", {}), ("PNG", {}), ("BMP", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})]
)
@pytest.mark.filterwarnings("error")
def test_pillows_own_pixel_limit_is_neither_needed_nor_changed(kind, options, monkeypatch):
    data = encode(PHOTO, kind, exif=oriented(6), **options)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    np.testing.assert_array_equal(pixels(data), expected)
    assert Image.MAX_IMAGE_PIXELS == 10


def test_reduced_decoding_stays_within_a_grey_level():
    preprocessing = Preprocessing(size=(56, 56), resize=64, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1))
    data = encode(picture(COLOURS["red"], np.random.default_rng(0), (1200, 800)), "JPEG")
    reduced, full = decode(data, preprocessing.decoding()), decode(data, Decoding())
    assert reduced.size == (300, 200)
    assert np.abs(preprocessing.crop(reduced).astype(int) - preprocessing.crop(full)).mean() < 1


@pytest.mark.parametrize("size", [(301, 240), (97, 411), (20, 13), (1, 1), (900, 40)])
def test_cropping_equals_torchvisions_resize_then_crop(size):
    image = picture(COLOURS["green"], np.random.default_rng(1), size)
    preprocessing = Preprocessing(size=(56, 56), resize=64, interpolation="bilinear", mean=(0, 0, 0), std=(1, 1, 1))
    expected = transforms.CenterCrop(56)(transforms.Resize(64)(image))
    np.testing.assert_allclose(preprocessing.crop(image), expected, atol=1)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(1000, 750), (128, 128), (131, 700)])
def test_shrinking_a_large_picture_equals_pillows_but_for_rounding(size, interpolation):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    preprocessing = Preprocessing(size=(56, 48), resize=64, interpolation=interpolation, mean=(0, 0, 0), std=(1, 1, 1))
    expected = transforms.CenterCrop((56, 48))(transforms.Resize(64, Image.Resampling[interpolation.upper()])(image))
    error = np.abs(preprocessing.crop(image).astype(int) - expected)
    assert error.max() <= 2 and error.mean() < 0.05


@pytest.mark.skipif(not (SHARED / "tools").is_dir(), reason="needs the benchmark data's everyday image generator")
def test_everyday_files_are_each_read_right(model):
    photo = min((SHARED / "data/objects").glob("*.jpg"))
    subprocess.run([sys.executable, SHARED / "tools/make_ordinary_images.py", photo, "out"], check=True)
    manifest = json.loads(Path("out/manifest.json").read_text())
    rows = run("score", "out/images", "--model", model, expect=3).rows
    assert sorted((row["path"], bool(row["error"])) for row in rows if "#" not in row["path"]) == sorted(
        (f"out/{entry['file']}", entry["expect"] == "error") for entry in manifest if entry["expect"] != "ignored"
    )
    for entry in manifest:
        if entry["expect"] == "same":
            item, *_ = open_source(f"out/{entry['file']}")
            difference = np.asarray(item.open(Decoding())).astype(int) - Image.open(f"out/{entry['twin']}")
            assert np.abs(difference).mean() <= entry["tolerance"], entry["file"]


@pytest.mark.parametrize("mode", ["1", "P", "RGBA"])
def test_a_huge_image_is_shrunk_in_tiles_to_the_same_picture(monkeypatch, mode):
    noise = np.random.default_rng(0).integers(0, 256, (451, 302, 4), dtype=np.uint8)
    data = encode(Image.fromarray(noise).convert(mode))
    whole = decode(data, Decoding(20))
    monkeypatch.setattr("rlle.data.images.pixels.HUGE_PIXELS", 60_000)
    np.testing.assert_array_equal(decode(data, Decoding(20)), whole.reduce(3))
    assert decode(data, Decoding(200)).size == decode(data, Decoding()).size == (151, 226)


@pytest.mark.parametrize("tile", [100, 2000])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_tiles_of_any_shape_give_the_whole_picture_at_one_scale(monkeypatch, mode, tile):
    values = np.random.default_rng(0).integers(0, 256, (61, 203, len(mode)))
    counts = (values * 4095 / 255).round()
    opacity = 1
    if mode.endswith("A"):
        values[:30, :, -1] = 10  # Only the other tiles show that the opacity has 16 bits.
        counts[..., -1] = values[..., -1] * 257
        opacity = values[..., -1:] / 255
    colours = values[..., : len(mode.removesuffix("A"))] * opacity + 255 * (1 - opacity)
    expected = Image.fromarray(np.broadcast_to(colours, (61, 203, 3)).round().astype(np.uint8))
    data = png_bytes(203, 61, 16, {"L": 0, "LA": 4, "RGB": 2, "RGBA": 6}[mode], [*map(bytes, counts.astype(">u2"))])
    monkeypatch.setattr("rlle.data.images.pixels.TILE_PIXELS", tile)
    np.testing.assert_allclose(pixels(data, bit_depth=12), expected, atol=1)
    assert peak_of(data) == 4095
    monkeypatch.setattr("rlle.data.images.pixels.HUGE_PIXELS", 5000)
    np.testing.assert_allclose(pixels(data, bit_depth=12, least_side=20), expected.reduce(3), atol=1)
    assert peak_of(data) == 4095


@pytest.mark.parametrize(
    ("width", "height", "depth", "colour_type"), [(4_000_000, 70, 16, 2), (1, 280_000_000, 1, 0), (10**8, 2, 8, 6)]
)
def test_an_image_that_would_take_gigabytes_is_refused_from_the_header(width, height, depth, colour_type):
    with pytest.raises(UnreadableImageError, match=f"too large to decode: {width} x {height} pixels"):
        pixels(png_bytes(width, height, depth, colour_type, [b""]))


@pytest.mark.parametrize("exif_at_the_end", [False, True])
@pytest.mark.parametrize("mode", ["LA", "RGB", "RGBA"])
def test_a_huge_colour_png_is_reduced_upright_and_in_its_own_colours(monkeypatch, mode, exif_at_the_end):
    photo = picture(COLOURS["red"], np.random.default_rng(0), (300, 450))
    photo.putalpha(photo.getchannel("R"))
    data = encode(photo.convert(mode), exif=oriented(6), icc_profile=linear_rgb_profile())
    if exif_at_the_end:
        start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
        data = data[:start] + data[end:-12] + data[start:end] + data[-12:]
    whole = decode(data, Decoding())
    assert whole.size == (450, 300)
    monkeypatch.setattr("rlle.data.images.pixels.HUGE_PIXELS", 60_000)
    monkeypatch.setattr("rlle.data.images.pixels.TILE_PIXELS", 5000)
    np.testing.assert_array_equal(decode(data, Decoding(20)), whole.reduce(3))
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode(data[: len(data) // 2], Decoding(20))


def test_a_progressive_jpeg_counts_whole_although_it_is_reduced():
    photo = Image.new("RGB", (1600, 1600))
    plain, progressive = (
        footprint_of(encode(photo, "JPEG", subsampling=0, progressive=flag), Decoding(100)) for flag in (False, True)
    )
    assert plain.size == progressive.size == (1600, 1600)
    assert plain.memory < 1600 * 1600
    assert progressive.memory - plain.memory == 1600 * 1600 * 3 * 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory as Linux does")
def test_score_reads_huge_images_on_many_threads_within_two_gigabytes(model):
    Path("deep.png").write_bytes(png_bytes(17_000, 17_000, 16, 0, [b"\xc0" * 34_000] * 17_000))
    Path("wide.png").write_bytes(png_bytes(4_000_000, 70, 1, 0, [b"\xff" * 500_000] * 70))
    Path("deep2.png").hardlink_to("deep.png")
    Image.new("L", (64, 64), 0xC0).save("grey.png")
    script = """
import resource, sys
from rlle.cli.main import process
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
code = process()
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
sys.exit(code)
"""
    words = ["score", "deep.png", "deep2.png", "wide.png", "grey.png", "--model", model, "--workers", "4"]
    *lines, kibibytes = subprocess.check_output([sys.executable, "-c", script, *words], text=True).splitlines()
    rows = {row["path"]: row for row in map(json.loads, lines)}
    assert int(kibibytes) * 1024 < 2e9
    assert rows["deep.png"]["novelty"] == pytest.approx(rows["grey.png"]["novelty"], rel=1e-3)
    assert rows["wide.png"]["verdict"] == "unknown"
