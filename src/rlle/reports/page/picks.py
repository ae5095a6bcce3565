"""What the page of `review` is about: the images that get a card, and what became of the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rlle.core.reviewing import Side
from rlle.inference.explanation import Part
from rlle.inference.rows import Score

Why = Side | Literal["stray", "unusual", "doubted"]


@dataclass(frozen=True, kw_only=True)
class Pick:
    """An image that gets a card."""

    row: Score
    digest: bytes
    why: Why
    """The last three are for images that have a label: set aside, among the strangest, or contradicted."""
    ranking: Sequence[int]
    """The indices of the classes, the likeliest first."""
    parts: Sequence[Part] = ()
    given_labels: Sequence[str] = ()
    """With `--labels`: its label, or all of them if the same image is there under several."""
    shots: Sequence[str] = ()
    """The paths of the copies, near-copies and images of its group that get no card because of it."""


@dataclass(frozen=True, kw_only=True)
class Tally:
    """With the picks and their shots, these account for every file of the source."""

    files: int
    known: int = 0
    """The model has an answer for these already."""
    unreadable: int = 0
    unsuspected: int = 0
    """Nothing speaks against their labels."""
    others: int = 0
    """A larger `-n` would show these."""


@dataclass(frozen=True, kw_only=True)
class Learner:
    """The model that the marks are for."""

    path: Path
    lineage: Sequence[str]
    """Its id, and then those of the models that it was made from."""
    lessons: Mapping[bytes, str | None]
    """The labels that it has been taught, by the images' digests."""
    learns_classes: bool


@dataclass(frozen=True, kw_only=True)
class Review:
    picks: Sequence[Pick]
    tally: Tally
    classes: Sequence[str]
    unknown: str
    """The label that `teach` reads as an example of an unknown."""
    source: str
    model: Learner
    of_labels: bool
