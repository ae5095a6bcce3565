import shutil

import numpy as np
import pytest
from helpers import COLOURS, ok, picture
from PIL import Image

from rlle.data.images.preprocessing import Preprocessing

CROP = Preprocessing(size=(224, 224), resize=256, interpolation="nearest", mean=(0, 0, 0), std=(1, 1, 1))
GUARDED = CROP.model_copy(update={"longest": 1.5})


@pytest.mark.parametrize("shape", [(240, 320), (300, 300), (400, 250)])
@pytest.mark.parametrize("preprocessing", [CROP, CROP.reframed("squash", 256), CROP.reframed("pad", 256), GUARDED])
def test_the_shares_are_those_of_the_rows_and_columns_that_arrive(shape, preprocessing):
    rows, columns = np.indices(shape)
    # Each pixel says where it lies. Blue tells it from the padding.
    places = np.dstack([rows * 255 / (shape[0] - 1), columns * 255 / (shape[1] - 1), np.ones(shape)])
    image = Image.fromarray(places.round().astype(np.uint8))
    seen = preprocessing.crop(image)
    spans = np.ptp(seen[seen[..., 2] == 1], axis=0)[:2] / 255
    assert preprocessing.shares_kept(image.size) == pytest.approx(spans, abs=0.015)


@pytest.mark.parametrize("size", [(256, 256), (384, 256), (256, 300)])
def test_a_picture_no_longer_than_the_training_pictures_is_cropped_as_ever(size):
    image = picture(COLOURS["red"], np.random.default_rng(0), size)
    np.testing.assert_array_equal(GUARDED.crop(image), CROP.crop(image))


@pytest.mark.parametrize(("size", "squashed"), [((1152, 256), (384, 256)), ((256, 1152), (256, 384))])
def test_a_longer_picture_is_squashed_to_their_shape_before_the_crop(size, squashed):
    image = picture(COLOURS["red"], np.random.default_rng(0), size)
    np.testing.assert_array_equal(GUARDED.crop(image), CROP.crop(image.resize(squashed, Image.Resampling.NEAREST)))
    for framing in ("squash", "pad"):
        np.testing.assert_array_equal(GUARDED.reframed(framing).crop(image), CROP.reframed(framing).crop(image))


def test_a_tall_strip_gets_the_pixels_of_a_plain_resize():
    """It is shortened before it is widened, for the memory that `benchmarks/decoding.py` measures."""
    rows, columns = np.indices((5000, 16))
    strip = Image.fromarray(np.dstack([rows / 20, columns * 16, rows % 200]).astype(np.uint8))
    expected = np.asarray(strip.resize((224, 224), Image.Resampling.BILINEAR), int)
    assert np.abs(CROP.reframed("squash", interpolation="bilinear").crop(strip) - expected).max() <= 1


def test_the_longest_shape_is_relative_to_the_inputs_and_stored_only_where_it_is_used():
    wide = CROP.model_copy(update={"size": (100, 200), "resize": (100, 200), "longest": 1.5})
    assert (wide.resized((1000, 100)), wide.resized((100, 1000))) == ((100, 300), (150, 200))
    assert "longest" not in CROP.model_dump() and Preprocessing(**GUARDED.model_dump()) == GUARDED


def test_finetune_says_what_it_sees_of_a_typical_picture_and_stores_the_longest(task):
    shutil.copytree(task.test, "d")
    Image.new("RGB", (68, 40), COLOURS["red"]).save("d/red/long.png")
    command = [*task.without_data, "--data", "d", "--head-steps", 5]
    cropped = ok(*command)
    assert "note: The model sees the middle 75% of a typical picture: 80% of its width and 94% of" in cropped.err
    assert cropped.json["model"]["preprocessing"]["longest"] == 1.75
    assert "The model sees" not in ok(*command, "--framing", "squash", "-o", "whole").err
