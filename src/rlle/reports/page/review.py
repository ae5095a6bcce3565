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
from rlle.data.labels import EXAMPLE
from rlle.data.listing import NOT_YET_LABELLED
from rlle.data.marks import HEADER, written_hash, written_path
from rlle.data.slips import LIST_OF_SEVERAL, MISSING_LABEL
from rlle.inference.comparison import Comparison, HeatMap
from rlle.reports.page.picks import Pick, Review, Why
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
# This much of a hash tells the lessons apart, and keeps a page small whose model has had many.
_LESSON_HASH_LENGTH = 13
_SCRIPTS = ("review_names.js", "review_marks.js", "review_drawing.js", "review.js")
_WHY: dict[Why, str] = {
    "passed": "Picked to stand for the most doubtful images that passed. It may be a miss.",
    "rejected": "Picked to stand for the images that came closest to passing. It may be a false alarm.",
    "strangest": "Picked as one of the strangest. It may be a new kind of thing.",
    "stray": "It lies far from all the rest, so it was set aside. Keeping its label brings it back.",
    "unusual": "It is among the strangest images of its class. If it is faulty, others like it may pass.",
    "doubted": "Judged by the other labelled images, it belongs to another class.",
}
_CONTRADICTED = "The same image is there under different labels. Your mark counts for every copy."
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
    why: str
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
    model = os.path.abspath(review.model.path)  # noqa: PTH100
    scripts = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _SCRIPTS)
    render(
        path,
        "review.html",
        review=review,
        cards=cards,
        heading=_heading(review),
        tally=_tally(review),
        state=_state(review, model) | {"numbered": len(cards[0].choices) if cards else 0},
        script="\n".join(['"use strict";', *scripts]),
        command=shlex.join(["rlle", "teach", "labels.csv", "--model", model]),
        lacks_training_images=any(map(_lacks_training_images, cards)),
        lacks_heat_maps=not review.of_labels and not any(card.heat for card in cards),
    )


def _state(review: Review, model: str) -> dict[str, object]:
    """Return what the scripts call `page`."""
    digests = [written_hash(pick.digest) for pick in review.picks]
    lessons = sorted(review.model.lessons.items())
    lessons_id = digest_of(*(part for digest, label in lessons for part in (digest, label or ""))).hex()
    classes_id = digest_of(*sorted(review.classes)).hex()
    return {
        "key": digest_of(model).hex(),
        "id": digest_of(review.model.lineage[0], lessons_id, classes_id, *digests).hex(),
        "header": HEADER,
        "digests": digests,
        "paths": [written_path(pick.row.path, pick.digest) for pick in review.picks],
        "classes": list(review.classes),
        "classesId": classes_id,
        "unknown": review.unknown,
        "example": EXAMPLE,
        "lineage": list(review.model.lineage),
        "lessons": lessons_id,
        "taught": [written_hash(digest)[:_LESSON_HASH_LENGTH] for digest, _ in lessons],
        "learnsClasses": review.model.learns_classes,
        "patterns": {
            "missing": MISSING_LABEL.pattern,
            "notYetLabelled": NOT_YET_LABELLED.pattern,
            "listOfSeveral": LIST_OF_SEVERAL.pattern,
        },
    }


def _heading(review: Review) -> str:
    if not review.of_labels:
        return "Images that the model may have wrong"
    return "Labels to check" if len(review.classes) > 1 else "The strangest images of the class"


def _tally(review: Review) -> str:
    """Account for every file."""
    tally = review.tally
    counts = {
        "with a card": len(review.picks),
        "that a card stands for": sum(len(pick.shots) for pick in review.picks),
        "that the model has an answer for": tally.known,
        "whose label nothing speaks against": tally.unsuspected,
        "unreadable": tally.unreadable,
        "not shown": tally.others,
    }
    parts = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
    advice = f" To see them all, run rlle review with -n {len(review.picks) + tally.others}." if tally.others else ""
    return f"{tally.files:,} image{'s' * (tally.files != 1)}: {parts}.{advice}"


def _card(pick: Pick, comparison: Comparison, classes: int) -> _Card:
    return _Card(
        pick=pick,
        picture=_jpeg(comparison.picture),
        heat=_overlaid(comparison.heat_map) if comparison.heat_map else None,
        neighbours=[(neighbour.item, _jpeg(neighbour.picture)) for neighbour in comparison.neighbours],
        why=_CONTRADICTED if len(pick.given_labels) > 1 else _WHY[pick.why],
        sentences=_reasons(pick),
        choices=range(classes) if classes <= _ALL_CLASSES_UP_TO else pick.ranking[:_LIKELY_CLASSES],
    )


def _lacks_training_images(card: _Card) -> bool:
    if card.pick.given_labels and card.picture is None:
        return True
    return not card.neighbours or any(jpeg is None for _, jpeg in card.neighbours)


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
