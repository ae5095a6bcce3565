"""How `teach` changes the table of images: it adds rows, and corrects labels."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.table import CALIBRATES, FITTED, TRAINS, AddedBy, ImageTable, Repeat, Role, Row
from rlle.checkpoints.whereabouts import holder_of, located, recall
from rlle.data.items import FileItem, Item
from rlle.data.marks import reviewed_digest
from rlle.data.names import canonical
from rlle.data.opening import open_source
from rlle.errors import InputError, UnreadableImageError, listing
from rlle.finetuning.data_checks import without_contradictions
from rlle.finetuning.rows import rows_for
from rlle.finetuning.splits import hold_out
from rlle.inference.extractor import Extractor
from rlle.runtime.events import log

# Paths stay strings here, as the table stores them.
# ruff: noqa: PTH100


@dataclass(frozen=True)
class Lesson:
    """What became of the images that the user gave."""

    rows: list[Row]
    """Those that are new to the model, or have a new label."""
    corrected: int
    new_classes: list[str]
    checked: list[Row] = field(default_factory=list)
    """Those whose label it confirms."""
    forgotten: list[Row] = field(default_factory=list)

    @property
    def examples(self) -> int:
        return sum(row.role == Role.UNKNOWN for row in self.rows)


def read_lesson(items: Sequence[Item], table: ImageTable, extractor: Extractor, *, exact: bool) -> list[Row]:
    """Return one row for each image. An item without a label is an example of an unknown, and a later item wins."""
    items = list(map(_where_it_was_reviewed, items))
    remembered = _remembered(items, table)
    present = [item for item in items if item not in remembered]
    if remembered:
        log.info("%d of the files are gone. The model knows them from before.", len(remembered))
    images = extractor.extract(present, "New images")
    images = images if exact else without_contradictions(images)
    if items and not remembered:
        images.require_any("what was given")
    found = remembered | dict(zip(images.items, rows_for(images, Role.TRAINING), strict=True))
    rows = {}
    for item in items:
        if item in found:
            rows[found[item].digest] = Row(
                digest=found[item].digest,
                role=Role.TRAINING if item.label else Role.UNKNOWN,
                group=found[item].digest,
                label=item.label,
                path=os.path.abspath(item.path),
                added_by=AddedBy.TEACH,
                features=found[item].features,
                strangeness=found[item].strangeness,
                item=None if item in remembered else item,
            )
    if not all(isinstance(row.as_item(), FileItem) for row in rows.values()):
        return list(rows.values())
    # The order of a table's rows must not change the model.
    return sorted(rows.values(), key=lambda row: PurePath(row.path).parts)


def compare_with(table: ImageTable, given: Sequence[Row], model: Checkpoint) -> Lesson:
    """Find what is new to the model in the `given` rows."""
    rows = []
    checked = []
    overruled = []
    corrected = 0
    classes = set(map(canonical, model.classifier.classes))
    # Nobody has looked at each image of a source that holds most of the model's data, and some new images.
    known = [row for row in given if table.get(row.digest) and not reviewed_digest(row.as_item())]
    unseen = {row.digest for row in known} if 2 * len(known) > len(table.having(*TRAINS)) else set()
    for new in given:
        old = table.get(new.digest)
        if not model.kind.learns_labels:
            new = replace(new, label=None)
        if old is None or old.role == Role.REPULSION:
            rows.append(new)
        elif _says_the_same(old, new) and (old.role != Role.STRAY or new.digest in unseen):
            if not (old.is_a_lesson or old.role == Role.UNKNOWN or new.digest in unseen):
                checked.append(replace(old, checked=True))
        elif new.digest in unseen and _would_undo_a_correction(old, new, classes):
            overruled.append(new.path)
        else:
            is_correction = _is_correction(old, new)
            rows.append(replace(_updated(old, new), corrected=old.corrected or is_correction))
            corrected += is_correction
    if overruled:
        log.info(
            "%d images keep the label that an earlier lesson gave them: %s. To change it, teach them alone.",
            len(overruled),
            listing(overruled, 3),
        )
    return Lesson(rows, corrected, sorted({row.label for row in rows if row.label} - classes), checked)


def with_lesson(table: ImageTable, lesson: Lesson, model: Checkpoint, *, holdout: float, seed: int) -> ImageTable:
    """Put the lesson's rows into the table. Every taught label is then learnt, or calibrates a class that is."""
    calibrating = len(table.having(*CALIBRATES))
    holds_out = bool(table.having(Role.HELD_OUT))
    relieved = _relieved_by(lesson.rows, table)
    if relieved:
        log.info(
            "%d of the %d calibration images are of groups that this lesson trains on, so they no longer calibrate.",
            relieved,
            calibrating,
        )
    table = table.put([*lesson.rows, *lesson.checked])
    if model.calibration and model.calibration.labelled:
        table = _calibrating_taught_classes(table, lesson, holdout if holds_out else None, seed)
    if not model.kind.learns_labels:
        return table
    # Neither an idle row, nor a held-out one whose class has nothing else, would teach the model its label.
    learnt = {row.label for row in table.training_samples}
    unused = [*table.having(Role.IDLE), *(row for row in table.having(Role.HELD_OUT) if row.label not in learnt)]
    table = table.put(replace(row, role=Role.TRAINING) for row in unused if _is_a_lesson(row))
    learnt = {None, *(row.label for row in table.training_samples)}
    return table.put(replace(row, role=Role.IDLE) for row in table.having(Role.HELD_OUT) if row.label not in learnt)


def classes_after(table: ImageTable, model: Checkpoint) -> list[str]:
    """The model's classes keep their places, and new ones follow."""
    if not model.kind.learns_labels:
        return model.classifier.classes
    learnt = {row.label for row in table.training_samples if row.label}
    before = {canonical(name): name for name in model.classifier.classes}
    classes = [name for label, name in before.items() if label in learnt] + sorted(learnt - before.keys())
    if not classes:
        raise InputError("That would leave no class.")
    taught = {name for step in model.history for name in step.new_classes}
    if len(classes) == 1 < len(before.keys() - taught):
        raise InputError(
            f"That would leave only {classes[0]}, and a classifier needs two or more classes. For a model of one "
            "class, run `rlle finetune` on its images."
        )
    lost = sorted(before.keys() - learnt)
    if lost:
        log.warning("The model will no longer know the classes that have no image left: %s.", listing(lost))
    return classes


def _where_it_was_reviewed(item: Item) -> Item:
    """A table can't spell every file name, such as one that is not UTF-8. This machine knows where its image is."""
    digest = reviewed_digest(item)
    if digest is None or holder_of(item.path):
        return item
    for path in filter(holder_of, recall([digest]).get(digest, ())):
        for found in open_source(str(holder_of(path))):
            if found.path == path and _can_be_read(found) and found.digest() == digest:
                return replace(found, label=item.label, columns=item.columns)
    return item


def _remembered(items: Sequence[Item], table: ImageTable) -> dict[Item, Row]:
    """Match the files that are gone with rows, by their hashes or paths. `review --labels` lists such files."""
    gone = [item for item in items if not any(map(os.path.exists, (item.path, item.path.partition("#")[0])))]
    if not gone:
        return {}
    by_name = defaultdict(list)
    for row in located(table):
        if row.path and row.features is not None:
            by_name[PurePath(row.path).name].append(row)
    remembered = {}
    for item in gone:
        digest = reviewed_digest(item)
        matches = [row for row in by_name[PurePath(item.path).name] if _is_same_place(row.path, item.path)]
        if digest:
            matches = [row for row in [table.get(digest)] if row and row.features is not None]
        if len(matches) == 1 and not _can_be_read(item):
            remembered[item] = matches[0]
    return remembered


def _is_same_place(stored: str, given: str) -> bool:
    """A relative path was stored from a working folder that is no longer known."""
    given = os.path.abspath(given)
    return given == os.path.abspath(stored) or given.endswith(os.sep + os.path.normpath(stored))


def _can_be_read(item: Item) -> bool:
    """The images of a built-in data set have paths, and no files."""
    try:
        item.digest()
    except UnreadableImageError:
        return False
    return True


def _says_the_same(old: Row, new: Row) -> bool:
    if Role.UNKNOWN in (old.role, new.role):
        return old.role == new.role
    labels = {old.label, *(repeat.label for repeat in old.repeats)}
    return old.role != Role.IDLE and (new.label is None or labels == {new.label})


def _would_undo_a_correction(old: Row, new: Row, classes: set[str]) -> bool:
    """A label that is new to the model renames a class."""
    was_answered = old.corrected or old.role == Role.UNKNOWN
    return was_answered and new.role != Role.UNKNOWN and (new.label is None or new.label in classes)


def _is_correction(old: Row, new: Row) -> bool:
    """An image that had no label, or that had this one and was idle, is only added."""
    if Role.UNKNOWN in (old.role, new.role):
        return old.label is not None or old.role in FITTED
    return old.label is not None and (old.label != new.label or bool(old.repeats))


def _updated(old: Row, new: Row) -> Row:
    """A row keeps its group. It keeps its role too, if only its label changes."""
    old = replace(
        old,
        features=new.features,
        strangeness=new.strangeness if old.strangeness is None else old.strangeness,
        path=old.path or new.path,
        item=new.item,
    )
    if new.role == Role.UNKNOWN:
        return replace(
            old,
            role=Role.UNKNOWN,
            label=None,
            repeats=(),
            repels=(),
            added_by=AddedBy.TEACH if old.label is None else old.added_by,
        )
    if old.role in (Role.UNKNOWN, Role.IDLE, Role.STRAY):
        return replace(old, role=Role.TRAINING, label=new.label, repeats=(), added_by=AddedBy.TEACH, labels_only=False)
    if old.role == Role.HELD_OUT and old.label is None:  # It goes on calibrating, and its new label is learnt too.
        return replace(old, role=Role.CROSS_FITTED, label=new.label, added_by=AddedBy.TEACH)
    return replace(old, label=new.label, repeats=tuple(Repeat(new.label, each.position) for each in old.repeats))


def _relieved_by(rows: Sequence[Row], table: ImageTable) -> int:
    digests = {row.digest for row in rows}
    groups = {row.group for row in rows if row.role in FITTED}
    return sum(row.group in groups and row.digest not in digests for row in table.having(Role.HELD_OUT))


def _calibrating_taught_classes(table: ImageTable, lesson: Lesson, holdout: float | None, seed: int) -> ImageTable:
    """Hand-picked images are not a random sample, so they don't calibrate, unless their class has no others."""
    sampled = {row.label for row in table.having(*CALIBRATES) if not row.is_taught}
    rows = [row for row in lesson.rows if row.label and row.label not in sampled]
    if holdout is None:
        return table.put(replace(row, role=Role.CROSS_FITTED) for row in rows)
    digests = {row.digest for row in rows}
    others = {row.group for row in table.having(*FITTED) if row.digest not in digests}
    numbers = {label: number for number, label in enumerate(sorted({str(row.label) for row in rows}))}
    labels = [numbers[str(row.label)] for row in rows]
    held = hold_out([row.group for row in rows], labels, holdout, seed, others | table.backbone_groups)
    roles = [Role.HELD_OUT if is_held else Role.TRAINING for is_held in held]
    return table.put(replace(row, role=role, repels=()) for row, role in zip(rows, roles, strict=True))


def _is_a_lesson(row: Row) -> bool:
    return row.is_taught and row.label is not None and row.features is not None
