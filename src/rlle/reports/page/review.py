"""The page of `review`: one card for each image, with the reasons why it is there. It runs no model."""

import math
import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from rlle.data.items import Item, digest_of
from rlle.inference.comparison import Comparison, HeatMap
from rlle.reports.page.picks import Pick, Review
from rlle.reports.page.rendering import render, thumbnail

_HEAT_SIDE = 224
_HEAT_COLOUR = (255, 40, 0)
_HEAT_OPACITY = 0.75
# With up to nine classes, each has the same digit on every card. With more, a card offers its likeliest.
_ALL_CLASSES_UP_TO = 9
_LIKELY_CLASSES = 4
# A part of the novelty is named if it is higher than on this share of the calibration images.
_UNUSUAL_SHARE = 0.9
_MOST_PARTS = 2
PART_SENTENCES = {
    "disagreement": "The model gives conflicting answers for it.",
    "boundary": "It fits no class much better than the others.",
    "isolation": "It is not typical of anything that the model has learnt.",
    "distance": "No training image looks much like it.",
    "doubt": "The model doubts that it is any of the classes.",
    "margin": "No class stands out for it.",
    "resemblance": "It looks like images that were marked as unknown before.",
    "patches": "One spot in it is unlike the training images.",
    "total": "The model is unsure what it shows.",
}


@dataclass(frozen=True, kw_only=True)
class _Card:
    """A pick as the template takes it. Pictures are JPEGs, and None where their file can't be read."""

    pick: Pick
    picture: bytes | None
    heat: bytes | None
    neighbours: list[tuple[Item, bytes | None]]
    sentences: list[str]
    choices: Sequence[int]


def write_review(path: Path, review: Review, comparisons: Iterable[Comparison]) -> None:
    """Write the page as one file.

    Args:
        path: Where to save it.
        review: The images to show, in order, and what they may be marked as.
        comparisons: The pictures for each of them. They are taken one by one, and kept only as JPEGs.
    """
    cards = [_card(pick, each, len(review.classes)) for pick, each in zip(review.picks, comparisons, strict=True)]
    # The browser saves the table in its own folder, so the table and the command need absolute paths.
    model = os.path.abspath(review.model)  # noqa: PTH100
    paths = [os.path.abspath(pick.row.path) for pick in review.picks]  # noqa: PTH100
    digests = [pick.digest.hex() for pick in review.picks]
    state = {
        "key": digest_of(model, str(review.of_labels), *review.classes, *sorted(digests)).hex(),
        "digests": digests,
        "paths": paths,
        "classes": list(review.classes),
        "unknown": review.unknown,
        "numbered": len(cards[0].choices) if cards else 0,
    }
    render(
        path,
        "review.html",
        review=review,
        cards=cards,
        state=state,
        script=Path(__file__).with_suffix(".js").read_text(encoding="utf-8"),
        command=shlex.join(["rlle", "teach", "labels.csv", "--model", model]),
        lacks_training_images=any(map(_lacks_training_images, cards)),
        lacks_heat_maps=not review.of_labels and not any(card.heat for card in cards),
    )


def _card(pick: Pick, comparison: Comparison, classes: int) -> _Card:
    return _Card(
        pick=pick,
        picture=_jpeg(comparison.picture),
        heat=_overlaid(comparison.heat_map) if comparison.heat_map else None,
        neighbours=[(neighbour.item, _jpeg(neighbour.picture)) for neighbour in comparison.neighbours],
        sentences=_doubts(pick) if pick.given_labels else _reasons(pick),
        choices=range(classes) if classes <= _ALL_CLASSES_UP_TO else pick.ranking[:_LIKELY_CLASSES],
    )


def _lacks_training_images(card: _Card) -> bool:
    if card.pick.given_labels and card.picture is None:
        return True
    return not card.neighbours or any(jpeg is None for _, jpeg in card.neighbours)


def _doubts(pick: Pick) -> list[str]:
    if len(pick.given_labels) > 1:
        return ["The same image is there under different labels. Your mark counts for every copy."]
    return ["Judged by the other labelled images, it belongs to another class."]


def _reasons(pick: Pick) -> list[str]:
    """Say how unusual an image is, and why, for a reader who has never heard of heads or novelty."""
    unusual = [part for part in pick.parts if part.contribution > 0 and (part.exceeds or 0) >= _UNUSUAL_SHARE]
    sentences = [PART_SENTENCES[part.name] for part in unusual[:_MOST_PARTS]]
    if pick.row.p_value is not None:
        percent = math.floor(100 * (1 - pick.row.p_value))
        sentences.append(f"It is more unusual than {percent}% of the images that the model knows.")
    return sentences


def _jpeg(picture: Image.Image | None) -> bytes | None:
    return None if picture is None else thumbnail(picture, max(picture.size))


def _overlaid(heat_map: HeatMap) -> bytes:
    grey = heat_map.picture.convert("L").convert("RGB")
    mask = Image.fromarray((255 * _HEAT_OPACITY * heat_map.heat).astype(np.uint8))
    mask = mask.resize(grey.size, Image.Resampling.BICUBIC)
    return thumbnail(Image.composite(Image.new("RGB", grey.size, _HEAT_COLOUR), grey, mask), _HEAT_SIDE)
