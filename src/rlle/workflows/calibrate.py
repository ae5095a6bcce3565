"""`rlle calibrate`, and the last step of `finetune`."""

import os
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from rlle.config import DEFAULT_FALSE_ALARM, CalibrateOptions, CalibrateSettings, PathLike, ScoreSettings, model_path
from rlle.core import calibration
from rlle.data.items import Unreadable
from rlle.data.labels import class_indices, labelled_only, without_labels
from rlle.data.opening import open_source
from rlle.errors import InputError
from rlle.models.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from rlle.models.features import Extractor, Features
from rlle.reports.documents import Document, describe_run, describe_threshold, describe_unreadable, write_json
from rlle.reports.evaluation import classification_section
from rlle.runtime.device import Compute, choose_compute
from rlle.runtime.events import log
from rlle.runtime.files import check_outputs
from rlle.workflows.checks import require_images, short_of_false_alarm, warn_of_limits
from rlle.workflows.training_data import labels_of


def calibrate(data: PathLike, **options: Unpack[CalibrateOptions]) -> Document:
    """Set a model's thresholds again, on in-distribution images that it never trained on; save it, and report.

    The options are those of `rlle calibrate`, with underscores for hyphens. No weight changes.
    """
    started = time.monotonic()
    settings = CalibrateSettings.checked(options)
    path, output = model_path(settings.model), model_path(settings.output)
    check_outputs([output, settings.report], inputs=[data])
    check_outputs([settings.report], inputs=[path])
    source = open_source(data, "val")
    compute = choose_compute(settings)
    checkpoint = load_checkpoint(path)
    classifier = checkpoint.classifier
    classifier.preprocessing = classifier.preprocessing.reading(settings.bit_depth, settings.resolution)
    items = without_labels(source) if settings.unlabelled else labelled_only(list(source), source.name)
    labelled = class_indices(items, classifier.classes, source.name) is not None
    _require_enough(len(items), source.name, settings)
    if settings.novelty:
        checkpoint = checkpoint.with_novelty(settings.novelty)
    _warn_of_doubts(checkpoint, source.name, labelled=labelled)

    extractor = Extractor(classifier, compute)
    features = require_images(extractor.extract(items, "Calibration images"), source.name)
    _require_enough(len(features), source.name, settings)
    checkpoint, sections = calibrated(checkpoint, features, source.name, settings, compute)
    replaced = f", and the earlier {output} is now {output}.bak" if output.exists() else ""
    save_checkpoint(checkpoint, output)
    warn_of_limits(checkpoint, settings)
    if path.resolve() != output.resolve() and not settings.output:
        log.info("%s is unchanged%s. To calibrate in place, add -o %s.", path, replaced, path)
    if settings.false_alarm != DEFAULT_FALSE_ALARM:
        log.info("The rate is not stored: give --false-alarm %g to `rlle score` too.", settings.false_alarm)
    return closing_report(
        describe_run(checkpoint.metadata, output, compute), sections, extractor.unreadable, started, settings.report
    )


def calibrated(
    checkpoint: Checkpoint, features: Features, source: str, targets: ScoreSettings, compute: Compute
) -> tuple[Checkpoint, Document]:
    """Return the checkpoint with a calibration on `features`, and the report's sections on it."""
    prediction = replace(checkpoint, calibration=None).predict(features.values)
    labels = labels_of(features, checkpoint.classifier)
    fitted = calibration.calibrate(prediction, labels)
    if labels is None and checkpoint.calibration is not None:  # Better than none, and no label can improve on it.
        fitted = replace(fitted, temperature=checkpoint.calibration.temperature)
    raw = prediction.log_probs
    tempered = raw if labels is None else calibration.out_of_fold_log_probs(raw, labels)
    sections = {
        "targets": {"false_alarm": targets.false_alarm, "coverage": targets.coverage},
        "calibration": {
            **classification_section(raw, tempered, labels),
            "temperature": fitted.temperature,
            "novelty_threshold": describe_threshold(fitted, targets.false_alarm),
        },
    }
    return replace(
        checkpoint, calibration=fitted, calibration_precision=compute.precision, calibration_data=source
    ), sections


def closing_report(
    head: Document, sections: Document, unreadable: Iterable[Unreadable], started: float, path: str | None
) -> Document:
    """Put together what `calibrate` and `finetune` report, and save it if there is a `path`."""
    seconds = round(time.monotonic() - started, 1)
    report = head | sections | {"unreadable": describe_unreadable(unreadable), "seconds": seconds}
    if path:
        write_json(report, Path(path))
    return report


def _require_enough(count: int, source: str, settings: CalibrateSettings) -> None:
    if lack := short_of_false_alarm(count, settings.false_alarm, source):
        raise InputError(f"Too few images: {lack}")


def _warn_of_doubts(checkpoint: Checkpoint, source: str, *, labelled: bool) -> None:
    training, earlier = checkpoint.training, checkpoint.calibration
    if training is None and checkpoint.keeps_layer:
        log.warning("This model's heads are not trained, so it will miss many unknowns. Use `rlle finetune` instead.")
    if training and os.path.realpath(training.data) == os.path.realpath(source):
        log.warning(
            "The model was trained on %s. If these are its training images, expect more false alarms than stated.",
            source,
        )
    if not labelled and earlier is not None and earlier.nonconformity is not None:
        log.warning("%s has no labels, so from now on label_set is null and no verdict is ambiguous.", source)
