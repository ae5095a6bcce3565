"""Complete a checkpoint's table from the images themselves, where the file lacks their features."""

from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.metadata import TrainingRecord
from rlle.checkpoints.table import TRAINS, ImageTable, Role, Row
from rlle.checkpoints.whereabouts import located
from rlle.errors import InputError, listing
from rlle.finetuning.finding import Places, find_images
from rlle.finetuning.old_models import listed_training, table_from_sources
from rlle.finetuning.rows import as_features, rows_for
from rlle.inference.extractor import Extractor
from rlle.inference.features import Features
from rlle.runtime.events import log

# If more of the images than this are missing, they have probably moved, and going on would unlearn them.
_FEW_MISSING = 0.1


def training_record(checkpoint: Checkpoint, path: Path) -> TrainingRecord:
    if checkpoint.training is None:
        raise InputError(
            f"{path} has not been trained by rlle. Run `rlle finetune --model {path} --data FOLDER` first."
        )
    return checkpoint.training


def require_images(checkpoint: Checkpoint, path: Path) -> None:
    if checkpoint.handed_on:
        raise InputError(f"{path} was exported without its table of images. Use the model that it was made from.")


def complete_table(checkpoint: Checkpoint, places: Places, extractor: Extractor) -> ImageTable:
    """Return the model's table, in which every row that trains, repels or calibrates has its features."""
    require_images(checkpoint, places.model)
    if checkpoint.table is None:
        return table_from_sources(checkpoint, training_record(checkpoint, places.model), places, extractor)
    lacking = [row for row in checkpoint.table if row.features is None and row.role not in (Role.IDLE, Role.STRAY)]
    return checkpoint.table.put(_with_features(lacking, checkpoint, places, extractor))


def training_images(checkpoint: Checkpoint, places: Places, extractor: Extractor, *, with_unused: bool) -> Features:
    """Return the images that the model trained on, for `review`. One that is gone is there too, and can't be opened.

    `with_unused` adds those of its data that were held out or set aside.
    """
    require_images(checkpoint, places.model)
    record = training_record(checkpoint, places.model)
    if checkpoint.table is None:
        return extractor.extract(listed_training(checkpoint, record, places), "Earlier images")
    table = located(checkpoint.table)
    rows = table.training_samples
    if with_unused:
        rows += table.having(Role.STRAY)
        rows += table.having(Role.HELD_OUT) if checkpoint.calibration_data == record.data else []
    rows = [row for row in _with_features(rows, checkpoint, places, extractor) if row.features is not None]
    elsewhere = [row for row in rows if not row.item and (places.train or not Path(row.path).is_file())]
    found = find_images(elsewhere, checkpoint, places, extractor.compute.workers)
    rows = [replace(row, item=found.get(row.digest, row.item)) for row in rows]
    return as_features(rows, checkpoint.classifier.heads.features)


def _with_features(rows: Sequence[Row], checkpoint: Checkpoint, places: Places, extractor: Extractor) -> list[Row]:
    """Look up by their content the rows that lack features. One that is lost becomes idle, and keeps its label."""
    lacking = [row for row in rows if row.features is None]
    found = find_images(lacking, checkpoint, places, extractor.compute.workers)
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
