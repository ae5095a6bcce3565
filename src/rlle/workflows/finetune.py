"""`rlle finetune`."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from rlle.config import (
    HEAD_EPOCHS,
    JOINT_BATCH_SIZE,
    FinetuneOptions,
    FinetuneSettings,
    PathLike,
    ScoreSettings,
    model_path,
)
from rlle.core.calibration import calibrate, out_of_fold_log_probs
from rlle.core.prediction import Prediction
from rlle.data.labels import training_classes
from rlle.data.repulsion import DEFAULT_REPULSION, open_repulsion
from rlle.data.sources import open_source
from rlle.models.checkpoint import Checkpoint, save_checkpoint
from rlle.models.ensemble import Classifier
from rlle.models.features import Extractor
from rlle.models.metadata import TrainingRecord
from rlle.reports.documents import (
    SCHEMA,
    Document,
    describe_environment,
    describe_model,
    describe_unreadable,
    write_json,
)
from rlle.reports.evaluation import classification_section
from rlle.runtime.device import Compute, choose_compute
from rlle.runtime.events import log
from rlle.runtime.files import check_outputs
from rlle.training.heads import BATCH_SIZE, fit_heads
from rlle.training.joint import fit_jointly
from rlle.training.objective import Objective
from rlle.training.schedule import Schedule, steps_for
from rlle.workflows.checks import require_images, warn_of_limits
from rlle.workflows.planning import merge_settings, resolve_settings, starting_point
from rlle.workflows.training_data import TrainingData, gather, labels_of, list_images

_FEW_STEPS = 300


def finetune(*, recipe: PathLike | None = None, **options: Unpack[FinetuneOptions]) -> Document:
    """Train heads that agree on the data and disagree elsewhere, calibrate them, save them, and report.

    The options are those of `rlle finetune`, with underscores for hyphens. They beat the YAML `recipe`.
    """
    started = time.monotonic()
    settings = merge_settings(recipe, options)
    output = model_path(settings.output)
    check_outputs([output, settings.report], inputs=[recipe, settings.weights, settings.classes, settings.data])
    compute = choose_compute(settings)
    source = open_source(settings.data or "builtin:digits", "train")
    images, val_images = list_images(source, settings.val)
    classes = training_classes(images, source.name)
    samplers = {text: open_repulsion(text) for text in settings.repulsion or DEFAULT_REPULSION}
    settings = resolve_settings(settings, compute)

    checkpoint = starting_point(settings, classes)
    classifier = checkpoint.classifier
    extractor = Extractor(classifier, compute)
    data = gather(images, val_images, [samplers[text] for text in settings.repulsion], classifier, extractor, settings)
    _warn_of_leak(checkpoint.training, data, settings)
    if settings.repulsion_weight is None:
        settings = settings.model_copy(update={"repulsion_weight": 1 / len(data.training)})

    _train(classifier, data, settings, compute)
    held_out = data.held_out
    if settings.mode == "joint":
        finetuned = Extractor(classifier, compute, cached=False)
        held_out = require_images(finetuned.extract(held_out.items, "Calibration images"), source.name)
    prediction, labels = checkpoint.predict(held_out.values), labels_of(held_out, classifier)
    record = TrainingRecord(
        data=source.name.removeprefix("builtin:"),
        builtin_data=source.builtin,
        images=len(data.training),
        fingerprint=data.fingerprint,
        repulsion={name: len(features) for name, features in data.repulsion.items()},
        settings={
            key: list(value) if isinstance(value, tuple) else value
            for key, value in settings.model_dump(exclude={"output", "report", "workers"}).items()
        },
    )
    checkpoint = replace(
        checkpoint, calibration=calibrate(prediction, labels), calibration_precision=compute.precision, training=record
    )
    save_checkpoint(checkpoint, output)

    targets = ScoreSettings()
    warn_of_limits(checkpoint, targets)
    report = {
        "schema": SCHEMA,
        "model": describe_model(checkpoint.metadata, output),
        "environment": describe_environment(compute),
        "targets": {"false_alarm": targets.false_alarm, "coverage": targets.coverage},
        "calibration": _calibration_section(checkpoint, prediction, labels, targets.false_alarm),
        "unreadable": describe_unreadable(extractor.unreadable),
        "seconds": round(time.monotonic() - started, 1),
    }
    if settings.report:
        write_json(report, Path(settings.report))
    return report


def _train(classifier: Classifier, data: TrainingData, settings: FinetuneSettings, compute: Compute) -> None:
    pool = [data.training, *data.repulsion.values()]
    images, *repulsion_images = map(len, pool)
    labels = labels_of(data.training, classifier)
    assert labels is not None
    objective = Objective(settings.method, settings.repulsion_weight or 0.0, settings.repulsion_space)

    # Small data needs a number of steps, not of epochs.
    steps = max(settings.head_steps, steps_for(HEAD_EPOCHS, images, BATCH_SIZE))
    if settings.mode == "heads" and settings.epochs:
        steps = steps_for(settings.epochs, images, BATCH_SIZE)
        if steps < _FEW_STEPS:
            log.warning(
                "--epochs %d is only %d steps, too few to fit heads well. Leave it out.", settings.epochs, steps
            )
    fit_heads(
        classifier.heads.to(compute.device),
        torch.cat([features.values for features in pool]),
        labels,
        objective,
        Schedule(images, repulsion_images, BATCH_SIZE, steps, settings.seed),
        learning_rate=settings.head_lr,
        weight_decay=settings.weight_decay,
    )
    if settings.mode == "joint":
        batch_size = settings.batch_size or JOINT_BATCH_SIZE
        steps = steps_for(settings.epochs or 1, images, batch_size)
        schedule = Schedule(images, repulsion_images, batch_size, steps, settings.seed)
        items = [item for features in pool for item in features.items]
        fit_jointly(classifier, items, labels, objective, schedule, settings, compute)


def _warn_of_leak(earlier: TrainingRecord | None, data: TrainingData, settings: FinetuneSettings) -> None:
    if settings.val:
        return
    if settings.weights or (earlier and earlier.fingerprint != data.fingerprint and not earlier.builtin_data):
        log.warning(
            "This model may have trained on the images that are now held out for calibration. If so, it will "
            "raise more false alarms than stated. Give images that it never saw with --val."
        )


def _calibration_section(
    checkpoint: Checkpoint, prediction: Prediction, labels: Tensor | None, false_alarm: float
) -> Document:
    assert checkpoint.calibration is not None
    raw = prediction.log_probs
    threshold = checkpoint.calibration.novelty_threshold(false_alarm)
    return {
        **classification_section(raw, raw if labels is None else out_of_fold_log_probs(raw, labels), labels),
        "temperature": checkpoint.calibration.temperature,
        "novelty_threshold": threshold if math.isfinite(threshold) else None,
    }
