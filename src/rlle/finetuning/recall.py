"""Complete a checkpoint's table from the images themselves, where the file alone is not enough.

Formats 1 and 2 have no table. Format 3 lacks most features, and so does a very large model of format 4.
"""

import os
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.metadata import TrainingRecord
from rlle.checkpoints.table import TRAINS, AddedBy, ImageTable, LearntBy, Role, Row
from rlle.data.items import Item
from rlle.data.labels import class_indices, without_labels
from rlle.data.names import canonical
from rlle.data.opening import open_source
from rlle.data.repulsion import DEFAULT_REPULSION, Sampler, SamplerInputs, open_repulsion
from rlle.data.sources.base import Split
from rlle.errors import InputError, listing
from rlle.finetuning.filling import cross_fitted, one_row_each, with_holdout, with_repulsion
from rlle.finetuning.fit import fingerprint_of
from rlle.finetuning.grouping import find_groups
from rlle.finetuning.plan import holdout_range
from rlle.finetuning.rows import as_features, rows_for
from rlle.inference.extractor import Extractor
from rlle.inference.features import Features
from rlle.runtime.events import log
from rlle.settings import REPULSION_IMAGES, FinetuneSettings

# If more of the images than this are missing, they have probably moved, and going on would unlearn them.
_FEW_MISSING = 0.1
_IMAGES_PER_GENERATED = 8


@dataclass(frozen=True)
class Places:
    """Where a model's images may be."""

    model: Path
    train: Sequence[str] = ()
    val: str | None = None
    """These two are the user's, and overrule what the checkpoint says."""


def training_record(checkpoint: Checkpoint, path: Path) -> TrainingRecord:
    if checkpoint.training is None:
        raise InputError(
            f"{path} has not been trained by rlle. Run `rlle finetune --model {path} --data FOLDER` first."
        )
    return checkpoint.training


def complete_table(checkpoint: Checkpoint, places: Places, extractor: Extractor) -> ImageTable:
    """Return the model's table, in which every row that trains, repels or calibrates has its features."""
    if checkpoint.table is None:
        return _table_from_sources(checkpoint, places, extractor)
    in_use = [row for row in checkpoint.table if row.role != Role.IDLE]
    return checkpoint.table.put(_with_features(in_use, checkpoint, places, extractor))


def training_images(checkpoint: Checkpoint, places: Places, extractor: Extractor, *, with_held_out: bool) -> Features:
    """Return the images that the model trained on, for `review`. One that is gone is there too, and can't be opened."""
    if checkpoint.table is None:
        return extractor.extract(_listed_training(checkpoint, places), "Earlier images")
    rows = checkpoint.table.training_samples
    if with_held_out and checkpoint.calibration_data == training_record(checkpoint, places.model).data:
        rows += checkpoint.table.having(Role.HELD_OUT)
    rows = [row for row in _with_features(rows, checkpoint, places, extractor) if row.features is not None]
    elsewhere = (row for row in rows if not row.item and (places.train or not Path(row.path).is_file()))
    found = _find_images({row.digest for row in elsewhere}, checkpoint, places, extractor)
    rows = [replace(row, item=found.get(row.digest, row.item)) for row in rows]
    return as_features(rows, checkpoint.classifier.heads.features)


def _with_features(rows: Sequence[Row], checkpoint: Checkpoint, places: Places, extractor: Extractor) -> list[Row]:
    """Look up by their content the rows that lack features. One that is lost becomes idle, and keeps its label."""
    lacking = [row for row in rows if row.features is None]
    found = _find_images({row.digest for row in lacking}, checkpoint, places, extractor)
    _check_found(checkpoint, lacking, found.keys(), places)
    images = extractor.extract(list(found.values()), "Earlier images")
    computed = {row.digest: row for row in rows_for(images, Role.TRAINING)}
    completed = []
    for row in rows:
        image = computed.get(row.digest)
        if image:
            completed.append(replace(row, features=image.features, item=image.item, path=image.path))
        elif row.features is None:
            completed.append(replace(row, role=Role.IDLE, repels=()))
        else:
            completed.append(row)
    return completed


def _find_images(wanted: Set[bytes], checkpoint: Checkpoint, places: Places, extractor: Extractor) -> dict[bytes, Item]:
    """Return those of the images that the model's sources still hold, whatever their names and labels are now."""
    found: dict[bytes, Item] = {}
    for items in _candidates(checkpoint, places) if wanted else ():
        for digest, item in zip(extractor.reader.digests(items, "Earlier images"), items, strict=True):
            if isinstance(digest, bytes) and digest in wanted:
                found.setdefault(digest, item)
        if len(found) == len(wanted):
            break
    return found


def _listed_training(checkpoint: Checkpoint, places: Places) -> list[Item]:
    """For formats 1 and 2, which list no images: whatever the training source now holds of the model's classes."""
    record = training_record(checkpoint, places.model)
    items = [item for text in places.train or record.sources for item in _find_source(text, "train", places)]
    if not checkpoint.kind.learns_labels:
        items = without_labels(items)
    else:
        classes = set(map(canonical, checkpoint.classifier.classes))
        items = [item for item in items if canonical(item.label or "") in classes]
    if not items:
        raise InputError(f"The training images are not in {record.data}. Say where they are now with --train.")
    return items


def _find_source(text: str, split: Split | None, places: Places) -> list[Item]:
    """List a source as it was typed: from the working folder, or else from the checkpoint's, or one above that."""
    if text in (*places.train, places.val):
        return list(open_source(text, split))
    if text == "-":
        return []
    beside_model = (os.path.join(folder, text) for folder in places.model.resolve().parents)  # noqa: PTH118
    for candidate in dict.fromkeys([text, *beside_model]):
        with suppress(InputError):
            return list(open_source(candidate, split))
    return []


def _candidates(checkpoint: Checkpoint, places: Places) -> Iterator[list[Item]]:
    training_sources = places.train or training_record(checkpoint, places.model).sources
    for text in training_sources:
        yield _find_source(text, "train", places)
    calibration_source = places.val or checkpoint.calibration_data
    if calibration_source:
        yield _find_source(calibration_source, "val", places)
    # A folder's table or its splits may have changed since.
    for text in training_sources:
        if Path(text).is_dir():
            yield _find_source(text, None, places)


def _check_found(checkpoint: Checkpoint, lacking: Sequence[Row], found: Set[bytes], places: Places) -> None:
    record = training_record(checkpoint, places.model)
    training = [row.digest in found for row in lacking if row.role in TRAINS]
    held_out = [row.digest in found for row in lacking if row.role == Role.HELD_OUT]
    _check_share(training, "training", "--train", listing(places.train), record.data)
    if checkpoint.calibration_data == record.data:
        _check_share(held_out, "calibration", "--train", listing(places.train) or places.val, record.data)
    else:
        _check_share(held_out, "calibration", "--val", places.val, checkpoint.calibration_data)


def _check_share(are_found: list[bool], kind: str, flag: str, given: str | None, stored: str | None) -> None:
    """Going on without many images takes the user's word, which is a flag that says where the others are."""
    missing = are_found.count(False)
    if not missing:
        return
    lack = f"{missing:,} of the model's {len(are_found):,} {kind} images are not in {given or stored}"
    if not given and missing > _FEW_MISSING * len(are_found):
        raise InputError(
            f"{lack} any more, and this checkpoint does not hold their features. Say where they are now with {flag}."
        )
    if missing == len(are_found):
        raise InputError(f"{lack}. Give {flag} the same files that the model had.")
    log.warning("%s. Going on without them.", lack)


def _table_from_sources(checkpoint: Checkpoint, places: Places, extractor: Extractor) -> ImageTable:
    """Read the sources that a checkpoint of format 1 or 2 names, as `finetune` did."""
    record = training_record(checkpoint, places.model)
    settings = record.head_settings
    assert settings is not None
    classes = checkpoint.classifier.classes
    training = extractor.extract(_listed_training(checkpoint, places), "Earlier images").require_any(record.data)
    groups = find_groups(training, training.at([]), checkpoint.classifier)
    samples = [replace(row, group=groups[row.digest]) for row in rows_for(training, Role.TRAINING)]

    held_out: list[Row] = []
    if places.val or checkpoint.calibration_data not in (None, record.data):
        given = _calibration_images(checkpoint, places, extractor, taken=groups.keys())
        held_out = list(rows_for(given, Role.HELD_OUT, AddedBy.CALIBRATE))
    elif not record.backbone_saw_images and settings.method != "sub-ensemble":
        samples = cross_fitted(samples, classes)
    else:
        shares = holdout_range(settings.holdout)
        samples = with_holdout(samples, classes, shares, settings.seed, ImageTable())
        if fingerprint_of([row for row in samples if row.role == Role.TRAINING]) != record.fingerprint:
            raise InputError(
                f"{places.model} is from an older rlle, and which images of {record.data} it trained on can't be "
                "told any more. Give images that it never saw with --val."
            )
    table = ImageTable([*one_row_each(samples), *held_out])
    table = table.after_training(LearntBy.BACKBONE if record.backbone_saw_images else LearntBy.HEADS)

    limit = record.settings.get("repulsion_images") if record.settings.get("mode") == "heads" else None
    inputs = SamplerInputs(
        training=[row.as_item() for row in table.training_samples],
        side=max(checkpoint.classifier.preprocessing.size),
        limit=limit if isinstance(limit, int) else REPULSION_IMAGES["heads"],
        seed=settings.seed,
        images_per_made=_IMAGES_PER_GENERATED,
        read_again=False,
    )
    samplers = _samplers(record) if settings.method == "fs-rlle" else []
    return with_repulsion(table, samplers, inputs, extractor.extract)


def _calibration_images(checkpoint: Checkpoint, places: Places, extractor: Extractor, taken: Set[bytes]) -> Features:
    text = places.val or str(checkpoint.calibration_data)
    items = _find_source(text, "val", places)
    if not items:
        raise InputError(f"The calibration images are not in {text} any more. Say where they are now with --val.")
    was_labelled = checkpoint.calibration is not None and checkpoint.calibration.nonconformity is not None
    items = [item for item in items if item.label] if was_labelled else without_labels(items)
    class_indices(items, checkpoint.classifier.classes, text)
    images = extractor.extract(items, "Calibration images").without_repeats()
    return images.where([digest not in taken for digest in images.digests]).require_any(text)


def _samplers(record: TrainingRecord) -> list[Sampler]:
    stored = FinetuneSettings.checked({"repulsion": record.settings.get("repulsion")}).repulsion
    samplers = []
    for text in stored or DEFAULT_REPULSION:
        try:
            samplers.append(open_repulsion(text)())
        except InputError:
            log.warning("The repulsion images of %s are gone, so generated ones take their place.", text)
            samplers += [open_repulsion(default)() for default in DEFAULT_REPULSION]
    return samplers
