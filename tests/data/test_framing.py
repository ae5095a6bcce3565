import logging

import numpy as np
import pytest
from helpers import ok
from PIL import Image
from rlle.data.framing import note_cropping

from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import ArrayItem

CROP = Preprocessing(size=(224, 224), resize=256, interpolation="nearest", mean=(0, 0, 0), std=(1, 1, 1))


@pytest.mark.parametrize("shape", [(240, 320), (300, 300), (400, 250)])
@pytest.mark.parametrize("preprocessing", [CROP, CROP.reframed("squash", 256), CROP.reframed("pad", 256)])
def test_the_shares_are_those_of_the_rows_and_columns_that_arrive(shape, preprocessing):
    rows, columns = np.indices(shape)
    # Each pixel says where it lies. Blue tells it from the padding.
    places = np.dstack([rows * 255 / (shape[0] - 1), columns * 255 / (shape[1] - 1), np.ones(shape)])
    image = Image.fromarray(places.round().astype(np.uint8))
    seen = preprocessing.crop(image)
    spans = np.ptp(seen[seen[..., 2] == 1], axis=0)[:2] / 255
    assert preprocessing.shares_kept(image) == pytest.approx(spans, abs=0.015)


def test_the_note_is_of_the_typical_picture_and_only_for_a_crop(caplog):
    caplog.set_level(logging.INFO)
    items = [ArrayItem("", None, np.zeros(shape, np.uint8)) for shape in ((48, 64), (48, 64), (48, 48))]
    note_cropping(items, CROP.reframed("squash"))
    note_cropping(items, CROP.reframed("pad"))
    assert not caplog.text
    note_cropping(items, CROP)
    assert "57% of a typical picture: 66% of its width and 88% of its height" in caplog.text


def test_finetune_says_what_it_sees(task):
    command = [*task.without_data, "--data", task.test, "--head-steps", 5]
    assert "note: The model sees the middle" in ok(*command).err
    assert "The model sees" not in ok(*command, "--framing", "squash", "-o", "whole").err
