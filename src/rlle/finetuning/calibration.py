"""The last step of `finetune`, `teach` and `calibrate`: the temperature and the thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.table import ImageTable, Row
from rlle.core.calibration import Calibration, LabelCalibration, fit_temperature, out_of_fold_log_probs, prevalence_of
from rlle.core.prediction import Prediction
from rlle.finetuning.rows import group_numbers, labels_of


@dataclass(frozen=True)
class Calibrated:
    """A checkpoint with a new calibration, and its predictions on the labelled calibration images, or else on all."""

    checkpoint: Checkpoint
    calibration: Calibration
    raw: Tensor  # log-probabilities [images, classes]
    tempered: Tensor  # the same, at out-of-fold temperatures
    labels: Tensor | None


def calibrated_on(
    model: Checkpoint, prediction: Prediction, rows: Sequence[Row], table: ImageTable, *, with_labels: bool
) -> Calibrated:
    """Calibrate on `rows` of the model's `table`, for each of which `prediction` has an entry.

    Without labels, the temperature and the label sets of the model's calibration stay.
    """
    setting = [at for at, row in enumerate(rows) if row.sets_threshold]
    labelled = [at for at, row in enumerate(rows) if with_labels and row.label is not None]
    on_setting = prediction.at(torch.tensor(setting)).by(model.novelty)
    calibration = Calibration.of(on_setting)
    labels = labels_of([rows[at] for at in labelled], model.classifier.classes)
    if labels is None:
        calibration = _with_earlier_labels(calibration, model.calibration)
        raw = on_setting.log_probs
        return Calibrated(replace(model, calibration=calibration), calibration, raw, raw, None)

    on_labelled = prediction.at(torch.tensor(labelled))
    raw = on_labelled.log_probs
    tempered = out_of_fold_log_probs(raw, labels, group_numbers([rows[at] for at in labelled]))
    label_sets = LabelCalibration.of(tempered, labels, _prevalence(model, table))
    if labelled != setting:
        novelty = on_labelled.by(model.novelty, calibration.scales).novelty
        label_sets = label_sets.with_p_values(calibration.p_values(novelty))
    calibration = replace(calibration, temperature=fit_temperature(raw, labels), labelled=label_sets)
    return Calibrated(replace(model, calibration=calibration), calibration, raw, tempered, labels)


def _with_earlier_labels(calibration: Calibration, earlier: Calibration | None) -> Calibration:
    if earlier is None:
        return calibration
    labelled = earlier.labelled and earlier.labelled.with_p_values(earlier.labelled_p_values)
    return replace(calibration, temperature=earlier.temperature, labelled=labelled)


def _prevalence(model: Checkpoint, table: ImageTable) -> Tensor | None:
    """rlle does not know what a network that keeps its predictions was trained on."""
    classes = model.classifier.classes
    labels = labels_of(table.training_samples, classes) if model.kind.learns_labels else None
    return None if labels is None else prevalence_of(labels.bincount(minlength=len(classes)))
