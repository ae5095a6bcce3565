"""`rlle finetune`."""

import time
from dataclasses import replace
from typing import Unpack

from rlle.config import (
    FinetuneOptions,
    FinetuneSettings,
    PathLike,
    ScoreSettings,
    model_path,
)
from rlle.data.bit_depth import detect_bit_depth
from rlle.data.items import Item
from rlle.data.opening import open_source
from rlle.data.repulsion import DEFAULT_REPULSION, open_repulsion
from rlle.data.sources.base import Source
from rlle.models.checkpoint import Checkpoint, save_checkpoint
from rlle.models.ensemble import Classifier
from rlle.models.metadata import TrainingRecord
from rlle.reports.documents import (
    Document,
    describe_run,
)
from rlle.runtime.device import Compute, choose_compute
from rlle.runtime.events import log
from rlle.runtime.files import check_outputs
from rlle.workflows.calibrate import calibrated, closing_report
from rlle.workflows.checks import warn_of_limits
from rlle.workflows.fitting import Fitting
from rlle.workflows.planning import DEFAULT_DATA, announce, decide_on_labels, merge_settings, resolve_settings
from rlle.workflows.starting import starting_point
from rlle.workflows.training_data import TrainingData, gather, list_images


def finetune(*, recipe: PathLike | None = None, **options: Unpack[FinetuneOptions]) -> Document:
    """Train heads that agree on the data and disagree elsewhere, calibrate them, save them, and report.

    The options are those of `rlle finetune`, with underscores for hyphens. They beat the YAML `recipe`.
    """
    started = time.monotonic()
    asked = merge_settings(recipe, options)
    output = model_path(asked.output)
    check_outputs([output, asked.report], inputs=[recipe, asked.weights, asked.classes, asked.data, asked.val])
    check_outputs([asked.report], inputs=[model_path(asked.model)])
    compute = choose_compute(asked)
    source = open_source(asked.data or DEFAULT_DATA, "train")
    repulsion = {text: open_repulsion(text) for text in asked.repulsion or DEFAULT_REPULSION}
    images, val_images = list_images(source, asked)
    classes = decide_on_labels(asked, images, source.name)
    settings = resolve_settings(asked, compute, images, unlabelled=classes is None)
    checkpoint = starting_point(settings, classes)
    announce(asked, settings)

    classifier = checkpoint.classifier
    samplers = [repulsion[text]() for text in settings.repulsion]
    _settle_reading(classifier, images, settings, compute)
    data = gather(images, val_images, samplers, classifier, settings, compute)
    _warn_of_leak(checkpoint, data, settings)
    if settings.repulsion_weight is None:
        settings = settings.model_copy(update={"repulsion_weight": 1 / len(data.training)})

    fitting = Fitting(checkpoint, data, settings, compute, output)
    fitted = fitting.run()
    assert settings.novelty
    checkpoint = replace(fitted.checkpoint, novelty=settings.novelty, training=_training_record(source, data, settings))
    targets = ScoreSettings()
    checkpoint, sections = calibrated(checkpoint, fitted.held_out, settings.val or source.name, targets, compute)
    save_checkpoint(checkpoint, output)
    fitting.discard_snapshots()

    sections["training_seconds"] = {stage: round(seconds, 2) for stage, seconds in fitted.seconds.items()}
    warn_of_limits(checkpoint, targets)
    return closing_report(
        describe_run(checkpoint.metadata, output, compute), sections, data.unreadable, started, settings.report
    )


def _settle_reading(classifier: Classifier, images: list[Item], settings: FinetuneSettings, compute: Compute) -> None:
    depth = settings.bit_depth or classifier.preprocessing.bit_depth
    if not depth and (depth := detect_bit_depth(images, compute.workers)):
        log.info(
            "The deep images hold %d-bit data, so %d is white. To overrule that, use --bit-depth.", depth, 2**depth - 1
        )
    classifier.preprocessing = classifier.preprocessing.reading(depth, settings.resolution)


def _training_record(source: Source, data: TrainingData, settings: FinetuneSettings) -> TrainingRecord:
    # Leaving out what does not shape the model lets two equal models have equal files.
    kept = settings.model_dump(exclude={"output", "report", "workers", "resume"})
    return TrainingRecord(
        data=source.name,
        data_set=source.builtin,
        images=len(data.training),
        fingerprint=data.fingerprint,
        repulsion={name: len(features) for name, features in data.repulsion.items()},
        settings={key: list(value) if isinstance(value, tuple) else value for key, value in kept.items()},
    )


def _warn_of_leak(start: Checkpoint, data: TrainingData, settings: FinetuneSettings) -> None:
    earlier = start.training
    own_weights = start.classifier.origin.loaded.startswith("file:")
    another_split = earlier and earlier.fingerprint != data.fingerprint and earlier.data_set != "digits"
    if not settings.val and (another_split or (own_weights and not earlier)):
        log.warning(
            "This model may have trained on the images that are now held out for calibration. If so, it will "
            "raise more false alarms than stated. Give images that it never saw with --val."
        )
