"""What `finetune --model` takes over: the lessons, the groups and the calibration images, or else all the images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.table import CALIBRATES, TRAINS, AddedBy, ImageTable, Role, Row
from rlle.checkpoints.whereabouts import located
from rlle.core.calibration import images_for_false_alarm
from rlle.data.items import Item
from rlle.data.labels import class_counts
from rlle.data.names import canonical
from rlle.data.reading import digests_of
from rlle.errors import InputError, listing
from rlle.finetuning.finding import Places, find_images, remember_places
from rlle.finetuning.sources import Listed
from rlle.runtime.events import log
from rlle.settings import DEFAULT_FALSE_ALARM, FinetuneSettings


@dataclass(frozen=True)
class Past:
    """A model that rlle trained, as a later run of `finetune` sees it."""

    model: Checkpoint
    path: Path
    table: ImageTable
    lost: dict[Item, Row]
    """The run's images that were not found. Only their stored features are left."""
    gives_calibration: bool

    @property
    def groups(self) -> str:
        assert self.model.training is not None
        return self.model.training.groups

    def remembering(self, row: Row) -> Row:
        """Give a row of the new run what the model knew of that image."""
        old = self.table.get(row.digest)
        if old is None:
            return row
        added_by = AddedBy.TEACH if old.added_by == AddedBy.TEACH else row.added_by
        checked = old.checked and old.label == row.label
        return replace(row, added_by=added_by, corrected=old.corrected, checked=checked, is_stored=old.is_stored)


def take_over(
    items: Listed, model: Checkpoint, path: Path, settings: FinetuneSettings, workers: int
) -> tuple[Listed, Past]:
    """Add the model's images to those that the user named. An answer that `teach` got overrules a source's label."""
    record = model.training
    assert record is not None
    if model.table is None and not items.training:
        raise InputError(f"{path} does not list its images. Name them with --data.")
    remember_places(model, path)
    table = located(model.table or ImageTable())
    from_the_field = [row for row in table.having(Role.HELD_OUT) if _is_from_the_field(row, model)]
    their_strays = [row for row in table.having(Role.STRAY) if row.added_by == AddedBy.CALIBRATE]
    others = table.without([*from_the_field, *their_strays])
    if items.calibration or settings.holdout:
        from_the_field = [replace(row, role=Role.IDLE) for row in from_the_field if row.is_a_lesson]
        others = others.put(from_the_field)
        from_the_field = []

    if items.training:
        wanted = [row for row in others if row.is_a_lesson or row.role == Role.UNKNOWN]
        items, given = _with_taught_labels(items, table, workers) if wanted or from_the_field else (items, set())
        wanted = [row for row in wanted if row.digest not in given]
    else:
        items = replace(items, name=record.data, data_set=record.data_set, exact=True)
        given = set()
        in_use = (*TRAINS, *CALIBRATES, Role.UNKNOWN, Role.STRAY)
        wanted = [row for row in others if row.role in in_use or (row.role == Role.IDLE and row.label)]
    wanted = _in_step_with(wanted, items, unlabelled=settings.unlabelled)
    classes = class_counts(items.training).keys() | {row.label for row in wanted if row.label}
    from_the_field = _still_of_use(from_the_field, given, classes, model)

    found = find_images([*wanted, *from_the_field], model, Places(path, settings.train), workers)
    lost: dict[Item, Row] = {}

    def items_of(rows: Sequence[Row]) -> list[Item]:
        listings = [(row, label) for row in rows for label in (row.label, *(each.label for each in row.repeats))]
        listed = [replace(row, item=found.get(row.digest), label=label).as_item() for row, label in listings]
        lost.update((item, row) for item, (row, _) in zip(listed, listings, strict=True) if row.digest not in found)
        return listed

    items = replace(
        items,
        training=[*items.training, *items_of([row for row in wanted if row.role != Role.UNKNOWN])],
        examples=[*items.examples, *items_of([row for row in wanted if row.role == Role.UNKNOWN])],
    )
    if from_the_field:
        items = replace(items, calibration=items_of(from_the_field), calibration_name=model.calibration_data or "")
    return items, Past(model, path, table, lost, gives_calibration=bool(from_the_field))


def require_found(past: Past, *, features_hold: bool, needs_patches: bool) -> None:
    """Stop if an image is needed that was not found. With `features_hold`, the backbone sees them as it did."""
    missing = {
        row.digest: item.path
        for item, row in past.lost.items()
        if not features_hold or row.features is None or (needs_patches and row.role != Role.UNKNOWN)
    }
    if missing:
        raise InputError(
            f"This run must read the images of {past.path} again, and can't find {len(missing):,} of them: "
            f"{listing(missing.values(), 10)}. Say where they are now with --train, or take them out of the model "
            "with `rlle teach --forget`."
        )


def _is_from_the_field(row: Row, model: Checkpoint) -> bool:
    """Before format 5, the images of `--val` were marked like the training data's."""
    had_val = bool(model.training and model.training.settings.get("val"))
    is_old = model.file is not None and model.file.format < 5
    return row.added_by == AddedBy.CALIBRATE or (is_old and had_val and row.added_by == AddedBy.FINETUNE)


def _with_taught_labels(items: Listed, table: ImageTable, workers: int) -> tuple[Listed, set[bytes]]:
    """Also return the digests of all that the user named."""
    named = [*items.training, *items.examples, *items.calibration]
    digests = dict(zip(named, digests_of(named, workers, items.name), strict=True))
    examples = list(items.examples)
    overruled = []

    def as_taught(source: Sequence[Item]) -> Iterator[Item]:
        for item in source:
            digest = digests[item]
            row = table.get(digest) if isinstance(digest, bytes) else None
            taught = row if row and row.is_taught and row.is_a_lesson else None
            if taught and taught.role == Role.UNKNOWN:
                examples.append(replace(item, label=None))
                overruled.append(item.path)
            elif taught and taught.label and item.label and taught.label != canonical(item.label):
                yield replace(item, label=taught.label)
                overruled.append(item.path)
            else:
                yield item

    items = replace(items, training=list(as_taught(items.training)), calibration=list(as_taught(items.calibration)))
    if overruled:
        log.info("%d images keep the label that `rlle teach` gave them: %s.", len(overruled), listing(overruled, 3))
    given = {digest for digest in digests.values() if isinstance(digest, bytes)}
    return replace(items, examples=examples), given


def _in_step_with(rows: list[Row], items: Listed, *, unlabelled: bool) -> list[Row]:
    """A run without labels has no use for those of the lessons."""
    if unlabelled or (items.training and not class_counts(items.training)):
        return [replace(row, label=None, repeats=()) for row in rows]
    return rows


def _still_of_use(rows: list[Row], given: set[bytes], classes: set[str], model: Checkpoint) -> list[Row]:
    """Images without labels may be of a class that the model is about to lose, and would then lift its threshold."""
    keeps_classes = not model.kind.learns_labels or classes >= set(map(canonical, model.classifier.classes))
    usable = [row for row in rows if row.digest not in given and (keeps_classes or row.label in classes)]
    setting = sum(row.sets_threshold for row in usable)
    if len(usable) < len(rows) and setting < images_for_false_alarm(DEFAULT_FALSE_ALARM):
        log.warning("The images of %s no longer suit this model, so they don't calibrate it.", model.calibration_data)
        return []
    return usable
