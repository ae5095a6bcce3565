"""Formats 1 and 2 list no images. Their table is made from the sources that they name."""

from collections.abc import Set
from dataclasses import replace

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.metadata import TrainingRecord
from rlle.checkpoints.table import AddedBy, ImageTable, LearntBy, Role, Row
from rlle.data.items import Item
from rlle.data.labels import class_indices, labelled_only, without_labels
from rlle.data.names import canonical
from rlle.data.repulsion import DEFAULT_REPULSION, Sampler, SamplerInputs, open_repulsion
from rlle.errors import InputError
from rlle.finetuning.filling import with_repulsion
from rlle.finetuning.finding import Places, find_source
from rlle.finetuning.fit import fingerprint_of
from rlle.finetuning.grouping import find_groups
from rlle.finetuning.plan import holdout_range
from rlle.finetuning.roles import cross_fitted, one_row_each, with_holdout
from rlle.finetuning.rows import rows_for
from rlle.inference.extractor import Extractor
from rlle.inference.features import Features
from rlle.runtime.events import log
from rlle.settings import REPULSION_IMAGES, FinetuneSettings

_IMAGES_PER_GENERATED = 8


def listed_training(checkpoint: Checkpoint, record: TrainingRecord, places: Places) -> list[Item]:
    """Return whatever the training source now holds of the model's classes."""
    items = [item for text in places.train or record.sources for item in find_source(text, "train", record, places)]
    if not checkpoint.kind.learns_labels:
        items = without_labels(items)
    else:
        classes = set(map(canonical, checkpoint.classifier.classes))
        items = [item for item in items if canonical(item.label or "") in classes]
    if not items:
        raise InputError(f"The training images are not in {record.data}. Say where they are now with --train.")
    return items


def table_from_sources(
    checkpoint: Checkpoint, record: TrainingRecord, places: Places, extractor: Extractor
) -> ImageTable:
    """Read the sources as `finetune` did."""
    settings = record.head_settings
    assert settings is not None
    classes = checkpoint.classifier.classes
    training = extractor.extract(listed_training(checkpoint, record, places), "Earlier images").require_any(record.data)
    groups = find_groups(training, training.at([]), checkpoint.classifier)
    samples = [replace(row, group=groups[row.digest]) for row in rows_for(training, Role.TRAINING)]

    can_cross_fit = not record.backbone_saw_images and settings.method != "sub-ensemble"
    held_out: list[Row] = []
    if places.val or checkpoint.calibration_data not in (None, record.data):
        given = _calibration_images(checkpoint, record, places, extractor, taken=groups.keys())
        held_out = list(rows_for(given, Role.HELD_OUT, AddedBy.CALIBRATE))
        if can_cross_fit and not any(row.label for row in held_out):
            samples = [replace(row, labels_only=True) for row in cross_fitted(samples, classes)]
    elif can_cross_fit:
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


def _calibration_images(
    checkpoint: Checkpoint, record: TrainingRecord, places: Places, extractor: Extractor, taken: Set[bytes]
) -> Features:
    text = places.val or str(checkpoint.calibration_data)
    items = find_source(text, "val", record, places)
    if not items:
        raise InputError(f"The calibration images are not in {text} any more. Say where they are now with --val.")
    has_label_sets = bool(checkpoint.calibration and checkpoint.calibration.labelled)
    items = labelled_only(items, text) if has_label_sets else without_labels(items)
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
