"""The cheap path for ordinary JPEGs, against Pillow."""

import io
from pathlib import Path

import numpy as np
import pytest
from helpers import encode, ok
from PIL import ExifTags, Image, ImageCms

import rlle
from rlle.data.images import preprocessing
from rlle.data.images.decoding import decode, decode_cheaply
from rlle.data.images.pixels import Decoding
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.images.textures import texture
from rlle.errors import UnreadableImageError

PHOTO = texture(np.random.default_rng(3), 512).resize((501, 375))
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("least_side", [None, 300, 180, 90, 40])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"subsampling": 0}),
        ("RGB", {"subsampling": 1}),
        ("RGB", {"progressive": True}),
        ("RGB", {"keep_rgb": True}),
        ("RGB", {"exif": turned(1)}),
        ("L", {}),
    ],
)
def test_an_ordinary_jpeg_gives_pillows_pixels_at_every_size(mode, options, least_side):
    data = encode(PHOTO.convert(mode), "JPEG", **options)
    expected = Image.open(io.BytesIO(data))
    if least_side:
        expected.draft(None, (least_side, least_side))
    pixels = decode_cheaply(data, Decoding(least_side), "")
    assert isinstance(pixels, np.ndarray)
    np.testing.assert_array_equal(pixels, expected.convert("RGB"))


@pytest.mark.parametrize(
    "data",
    [
        encode(PHOTO.convert("CMYK"), "JPEG"),
        encode(PHOTO, "JPEG", exif=turned(6)),
        encode(PHOTO, "JPEG", icc_profile=SRGB),
        encode(PHOTO, "JPEG").replace(b"\xff\xdb", b"junk\xff\xdb", 1),
        encode(PHOTO, "PNG"),
    ],
    ids=["CMYK", "turned", "profile", "junk between segments", "PNG"],
)
def test_any_other_file_is_read_by_the_full_decoder(data):
    picture = decode_cheaply(data, Decoding(), "")
    assert isinstance(picture, Image.Image)
    np.testing.assert_array_equal(picture, decode(data, Decoding()))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("share", [0.001, 0.02, 0.5, 0.98])
def test_a_jpeg_that_is_cut_short_is_an_error(progressive, share):
    data = encode(PHOTO, "JPEG", progressive=progressive)
    with pytest.raises(UnreadableImageError):
        decode_cheaply(data[: int(share * len(data))], Decoding(), "")


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(500, 375), (320, 240), (32, 32), (4000, 30)])
def test_a_crop_is_pillows_but_for_rounding_whichever_decoder_came_before(interpolation, size):
    image = PHOTO.resize(size)
    steps = Preprocessing(size=(224, 224), resize=256, interpolation=interpolation, mean=(0, 0, 0), std=(1, 1, 1))
    height, width = steps.resized(size)
    left = round((width - 224) / 2)
    expected = image.resize((width, height), Image.Resampling[interpolation.upper()]).crop((left, 16, left + 224, 240))
    np.testing.assert_array_equal(steps.crop(np.array(image)), steps.crop(image))
    error = np.abs(steps.crop(image).astype(int) - expected)
    assert error.max() <= 2 and error.mean() < 0.05


@pytest.mark.slow
def test_a_model_of_a_steady_scene_that_pillows_resize_calibrated_keeps_its_verdicts(task, monkeypatch):
    """Only the sensor's noise differs among these pictures, so nothing hides a change of rounding."""
    scene = np.asarray(PHOTO.resize((280, 210)), float)
    for number in range(100):
        file = Path("good" if number < 60 else "new", f"{number}.jpg")
        file.parent.mkdir(exist_ok=True)
        noise = np.random.default_rng(number).normal(0, 3, (210, 280, 1))
        Image.fromarray((scene + noise).clip(0, 255).astype(np.uint8)).save(file, quality=92)
    with monkeypatch.context() as earlier:
        earlier.setattr(preprocessing, "_torch_is_faster", lambda *_: False)
        ok(*task.without_data, "--data", "good", "--novelty", "local", "--image-size", 160, "--head-steps", 5)
        before = np.array([row.novelty for row in rlle.score("new")])
    after = np.array([row.novelty for row in rlle.score("new")])
    assert abs((after - before).mean()) < 0.2 * before.std()
