"""Classes that differ in something other than what they show are named."""

import numpy as np
import pytest
from helpers import COLOURS, encode, picture
from PIL import ExifTags, Image

from rlle.data.items import BrokenItem, BytesItem
from rlle.data.survey import survey, warn_of_shortcuts


def photos(label, size=(48, 40), mode="RGB", count=6, **options):
    rng = np.random.default_rng(0)
    files = (encode(picture(COLOURS["red"], rng, size).convert(mode), "JPEG", **options) for _ in range(count))
    return [BytesItem("", label, file) for file in files]


def test_classes_of_different_sizes_are_named_with_the_resolution_that_evens_them(caplog):
    warn_of_shortcuts(survey(photos("good") + photos("bad", (400, 300)), None, 1))
    (warning,) = caplog.messages
    assert "good have a size of up to 48 x 40, and those of bad 400 x 300" in warning and "--resolution 40" in warning


def test_a_grey_class_beside_one_in_colour_is_named(caplog):
    warn_of_shortcuts(survey(photos("good", mode="L") + photos("bad"), None, 1))
    (warning,) = caplog.messages
    assert "good are grey, and those of bad are in colour" in warning


@pytest.mark.parametrize(
    "items",
    [
        photos("a") + photos("b", (40, 52)),
        photos("a", mode="L") + photos("b", mode="L"),
        photos("a") + photos("a", (200, 200), "L") + photos("b") + photos("b", (200, 200)),
        photos("a") + photos("b", (200, 200), "L", count=5),
        photos("a") + photos(None, (200, 200), "L"),
        [*photos("a"), BrokenItem("", "b", "damaged")],
        [],
    ],
    ids=["alike", "all grey", "mixed", "too few", "unlabelled", "unreadable", "none"],
)
def test_ordinary_data_gets_no_warning(items, caplog):
    warn_of_shortcuts(survey(items, None, 1))
    assert not caplog.text


def test_a_size_is_that_of_the_upright_picture_in_full():
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    (glance,) = survey(photos("a", (400, 300), count=1, exif=turned), None, 1)
    assert glance.size == (300, 400)
