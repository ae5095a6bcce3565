"""How `calibrate` changes the table of images: other rows calibrate, and no weight changes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.metadata import Step
from rlle.checkpoints.table import TRAINS, AddedBy, ImageTable, Role, Row
from rlle.checkpoints.whereabouts import remember_images
from rlle.core.prediction import Prediction
from rlle.core.uncertainty import Uncertainty
from rlle.data.names import canonical
from rlle.finetuning.calibration import Calibrated, calibrated_on
from rlle.finetuning.roles import without_strays
from rlle.finetuning.rows import features_of, rows_for, strangeness_of_rows
from rlle.inference.features import Features
from rlle.runtime.events import log


@dataclass(frozen=True)
class CalibrationSet:
    table: ImageTable
    labelled: bool
    source: str

    @property
    def rows(self) -> list[Row]:
        return [row for row in self.table if row.sets_threshold]


def offer_images(
    model: Checkpoint,
    images: Features,
    groups: Mapping[bytes, bytes],
    source: str,
    precision: str,
    *,
    finds_strays: bool = True,
) -> CalibrationSet:
    """Let these images calibrate in place of the earlier ones, and warn of those that can't."""
    before = model.table or ImageTable()
    trained_groups = before.groups_of(*TRAINS, Role.UNKNOWN) | before.backbone_groups
    classes = set(map(canonical, model.classifier.classes))
    refused: Counter[str] = Counter()
    labelled = any(item.label is not None for item in images.items)
    # The calibration has such an image's novelty from heads that never saw it, but too little of their probabilities.
    out_of_fold = {} if labelled else _out_of_fold(model, precision)
    reused = []
    rows = []
    for new in rows_for(images.without_repeats(), Role.HELD_OUT, AddedBy.CALIBRATE):
        old = before.get(new.digest)
        new = replace(new, group=groups.get(new.digest, old.group if old else new.digest))
        if old and old.digest in out_of_fold:
            reused.append(replace(old, features=new.features, item=new.item))
        elif old and old.role == Role.UNKNOWN:
            refused["are examples of unknowns"] += 1
        elif old and (old.learnt_by or old.role in TRAINS):
            refused["the model trained on"] += 1
        elif new.group in trained_groups:
            refused["are of groups that the model trained on"] += 1
        else:
            rows.append(_merged(old, new, classes) if old else new)
    for reason, count in refused.items():
        log.warning("Leaving out %d images of %s, which %s.", count, source, reason)
    if finds_strays:
        rows = without_strays(rows, (), trusted=before.having(*TRAINS))
    relieved = before.without_calibration() if labelled else before.without_threshold()
    return CalibrationSet(relieved.put([*reused, *rows]), labelled, source)


def recalibrate(model: Checkpoint, chosen: CalibrationSet, precision: str) -> Calibrated:
    rows = chosen.rows
    features = features_of(rows, model.classifier.heads.features)
    prediction = replace(model, calibration=None).predict(features, strangeness_of_rows(rows))
    prediction = _with_earlier_evidence(prediction, rows, model, precision)
    step = Step(command="calibrate", parent=model.id, added={"calibration": len(rows)})
    model = replace(model, calibration_precision=precision, calibration_data=chosen.source).with_step(step)
    # A table that listed only these images would say that the model trained on none.
    if model.stored_table and model.training:
        record = model.training.model_copy(update={"strays": len(chosen.table.having(Role.STRAY))})
        model = replace(model, training=record).with_table(chosen.table)
        remember_images(chosen.table)
    return calibrated_on(model, prediction, rows, chosen.table, with_labels=chosen.labelled)


def _out_of_fold(model: Checkpoint, precision: str) -> dict[bytes, int]:
    """Return the training images whose entries in the calibration still hold, with the places of those."""
    calibration = model.calibration
    if not (model.table and calibration) or calibration.pooled_scales or precision != model.calibration_precision:
        return {}
    setting = (row for row in model.table if row.sets_threshold)
    return {row.digest: at for at, row in enumerate(setting) if row.role == Role.CROSS_FITTED}


def _with_earlier_evidence(
    prediction: Prediction, rows: Sequence[Row], model: Checkpoint, precision: str
) -> Prediction:
    places = _out_of_fold(model, precision)
    new = [at for at, row in enumerate(rows) if row.digest in places]
    if not new:
        return prediction
    earlier = model.calibration
    assert earlier and earlier.evidence and prediction.evidence
    old = [places[rows[at].digest] for at in new]

    def merged(own: Tensor, stored: Tensor) -> Tensor:
        return own.index_put((torch.tensor(new),), stored[old])

    uncertainty = Uncertainty(
        **{name: merged(own, earlier.scores[name]) for name, own in prediction.uncertainty._asdict().items()}
    )
    parts = merged(prediction.evidence.parts, earlier.evidence.parts)
    clusters = merged(prediction.evidence.clusters, earlier.evidence.clusters)
    return replace(
        prediction, uncertainty=uncertainty, evidence=replace(prediction.evidence, parts=parts, clusters=clusters)
    )


def _merged(old: Row, new: Row, classes: set[str]) -> Row:
    """A label that `teach` gave or confirmed overrules the source's."""
    keeps_label = old.label in classes and (old.is_taught or old.checked or new.label is None)
    return replace(
        old,
        role=Role.HELD_OUT,
        group=new.group,
        label=old.label if keeps_label else new.label,
        path=old.path or new.path,
        repels=(),
        labels_only=False,
        item=new.item,
        features=new.features,
    )
