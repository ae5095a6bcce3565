"""The table of images: all that a model knows of each image, in one row.

`finetune`, `teach` and `calibrate` differ only in how they fill it. Every table keeps three rules:

1. An image is in it once. Images are told apart by their content.
2. A group is never split: no image is held out while another of its group trains.
3. What trained the backbone never calibrates it, and neither does the rest of its group.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rlle.data.items import Item, RememberedItem, digest_of


class Role(IntEnum):
    """What an image does for the model. Checkpoints store the numbers of this and the next two."""

    TRAINING = 0
    CROSS_FITTED = 1
    """It trains the model, and calibrates it out of fold."""
    HELD_OUT = 2
    """It only calibrates."""
    UNKNOWN = 3
    """It is an example of what must be unknown."""
    REPULSION = 4
    """It only repels the heads."""
    IDLE = 5
    """It does nothing now. The row remembers its label, or that earlier weights trained on it."""
    STRAY = 6
    """It lies far from all the rest, so it neither trains nor calibrates."""


class AddedBy(IntEnum):
    FINETUNE = 0
    TEACH = 1
    CALIBRATE = 2
    """Or by `finetune --val`."""


class LearntBy(IntEnum):
    """The deepest part of the model whose weights have trained on an image."""

    NOTHING = 0
    HEADS = 1
    BACKBONE = 2


TRAINS = (Role.TRAINING, Role.CROSS_FITTED)
CALIBRATES = (Role.CROSS_FITTED, Role.HELD_OUT)
FITTED = (*TRAINS, Role.UNKNOWN)


class Repeat(NamedTuple):
    """A further listing of a training image: a copy of its file, or another vote on its label."""

    label: str | None
    position: int
    """Its place among the training samples, which decides the batches that it falls into."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Row:
    digest: bytes
    role: Role
    group: bytes
    """The images of one patient, part or video share it. An image that has no relatives is its own group."""
    label: str | None = None
    path: str = ""
    """Checkpoints don't store it. `whereabouts.py` keeps it on the user's machine."""
    repeats: tuple[Repeat, ...] = ()
    repels: tuple[str, ...] = ()
    """The repulsion sources that list it. A training image may repel too."""
    added_by: AddedBy = AddedBy.FINETUNE
    corrected: bool = False
    """`teach` changed its label."""
    checked: bool = False
    """`teach` confirmed its label."""
    labels_only: bool = False
    """It calibrates the label sets, while unlabelled images from the field set the threshold."""
    learnt_by: LearntBy = LearntBy.NOTHING
    features: np.ndarray | None = None
    """Float32 [features], from the model's backbone. None until they are computed or found again."""
    is_stored: bool = False
    """A checkpoint had its features, so every later one keeps them, however large it grows."""
    strangeness: np.ndarray | None = None
    """Float32 [sections], for a model with a bank: how far its strangest patches are from those of other groups."""
    patches: np.ndarray | None = None
    """Float16 [patches, channels]: its strangest ones, to measure again when the bank changes."""
    item: Item | None = None
    """The image itself, where this run has it. Checkpoints don't store it."""

    @property
    def is_taught(self) -> bool:
        return self.added_by == AddedBy.TEACH or self.corrected

    @property
    def is_a_lesson(self) -> bool:
        """It holds a person's answer, which no source of the model would give again."""
        return (self.is_taught or self.checked) and (self.label is not None or self.role != Role.IDLE)

    @property
    def sets_threshold(self) -> bool:
        return self.role in CALIBRATES and not self.labels_only

    def as_item(self) -> Item:
        """Return the image under this row's label. If it is not at hand, its last known path stands for it."""
        if self.item is None:
            return RememberedItem(self.path or f"image {self.digest.hex()[:12]}", self.label, self.digest, page=0)
        return self.item if self.item.label == self.label else replace(self.item, label=self.label)


class ImageTable:
    """An immutable table. Making one takes out of the calibration whatever would break rule 2 or 3."""

    def __init__(self, rows: Iterable[Row] = (), repulsion_sources: Sequence[str] = ()) -> None:
        by_digest: dict[bytes, Row] = {}
        for row in rows:
            if row.digest in by_digest:
                raise ValueError("its table lists an image twice")
            by_digest[row.digest] = row
        self._rows = _without_leaks(by_digest)
        self.repulsion_sources = tuple(repulsion_sources)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows.values())

    def get(self, digest: bytes) -> Row | None:
        return self._rows.get(digest)

    def having(self, *roles: Role) -> list[Row]:
        return [row for row in self if row.role in roles]

    def put(self, rows: Iterable[Row]) -> "ImageTable":
        """Return the table with these rows. Each takes the place of its image's row, or else joins the end."""
        merged = self._rows | {row.digest: row for row in rows}
        return ImageTable(merged.values(), self.repulsion_sources)

    def without(self, rows: Iterable[Row]) -> "ImageTable":
        gone = {row.digest for row in rows}
        return ImageTable((row for row in self if row.digest not in gone), self.repulsion_sources)

    def with_repulsion(self, source: str, images: Iterable[Row]) -> "ImageTable":
        """Add a repulsion source. An image that the table has already keeps its row, and repels as well."""
        rows = dict(self._rows)
        for image in images:
            row = rows.get(image.digest, image)
            rows[image.digest] = replace(row, repels=(*row.repels, source))
        return ImageTable(rows.values(), [*self.repulsion_sources, source])

    def without_calibration(self) -> "ImageTable":
        """Relieve the calibration images. Those that `calibrate` alone brought are forgotten."""
        rows = []
        for row in self:
            is_forgotten = row.added_by == AddedBy.CALIBRATE and not (row.is_a_lesson or row.learnt_by)
            if row.role == Role.CROSS_FITTED:
                rows.append(replace(row, role=Role.TRAINING, labels_only=False, patches=None))
            elif row.role == Role.HELD_OUT and not is_forgotten:
                rows.append(replace(row, role=Role.IDLE, labels_only=False, patches=None))
            elif row.role not in (Role.HELD_OUT, Role.STRAY) or not is_forgotten:
                rows.append(row)
        return ImageTable(rows, self.repulsion_sources)

    def without_threshold(self) -> "ImageTable":
        """Like `without_calibration`, but the labelled images go on calibrating the label sets."""
        labelled = [replace(row, labels_only=True, patches=None) for row in self.having(*CALIBRATES) if row.label]
        return self.without_calibration().put(labelled)

    def after_training(self, part: LearntBy) -> "ImageTable":
        """Record that this part of the model has trained on the training images and the examples."""
        return self.put(replace(row, learnt_by=part) for row in self.having(*FITTED) if row.learnt_by < part)

    def with_new_heads(self) -> "ImageTable":
        """Record that the heads start afresh, and so have trained on nothing."""
        return self.put(replace(row, learnt_by=LearntBy.NOTHING) for row in self if row.learnt_by == LearntBy.HEADS)

    @property
    def training_samples(self) -> list[Row]:
        """The training images as batches are drawn from them: one that was listed several times counts as often."""
        samples = self.having(*TRAINS)
        repeats = [(repeat, row) for row in samples for repeat in row.repeats]
        for repeat, row in sorted(repeats, key=lambda pair: pair[0].position):
            samples.insert(repeat.position, replace(row, label=repeat.label, repeats=()))
        return samples

    @property
    def repulsion(self) -> dict[str, list[Row]]:
        """The images of each repulsion source that has any."""
        by_source: dict[str, list[Row]] = {source: [] for source in self.repulsion_sources}
        for row in self:
            for source in row.repels:
                by_source[source].append(row)
        return {source: rows for source, rows in by_source.items() if rows}

    @property
    def trained_on(self) -> set[bytes]:
        return {row.digest for row in self if row.learnt_by}

    def groups_of(self, *roles: Role) -> set[bytes]:
        return {row.group for row in self.having(*roles)}

    @property
    def backbone_groups(self) -> set[bytes]:
        """The groups that trained the backbone, and so may never calibrate."""
        return _backbone_groups(self)


def group_apart(group: bytes) -> bytes:
    """Rename a calibration image's group where only its looks tie it to training images. The user's split stands."""
    return digest_of("apart", group)


def _backbone_groups(rows: Iterable[Row]) -> set[bytes]:
    return {row.group for row in rows if row.learnt_by == LearntBy.BACKBONE}


def _without_leaks(rows: dict[bytes, Row]) -> dict[bytes, Row]:
    backbone_groups = _backbone_groups(rows.values())
    fitted_groups = backbone_groups | {row.group for row in rows.values() if row.role in FITTED}
    relieved = {}
    for digest, row in rows.items():
        if row.role == Role.HELD_OUT and row.group in fitted_groups:
            relieved[digest] = replace(row, role=Role.IDLE)
        elif row.role == Role.CROSS_FITTED and row.group in backbone_groups:
            relieved[digest] = replace(row, role=Role.TRAINING)
    return rows | relieved
