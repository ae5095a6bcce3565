"""`rlle drift`."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Unpack

import numpy as np
from torch import Tensor

from rlle.config import DriftOptions, DriftSettings, PathLike, model_path
from rlle.core.drift import class_mix, unfamiliarity
from rlle.data.items import Unreadable
from rlle.data.loading import Batch
from rlle.data.opening import open_sources
from rlle.data.sources.base import Source
from rlle.errors import InputError
from rlle.models.checkpoint import Checkpoint
from rlle.models.features import Extractor
from rlle.reports.documents import Document, describe_run, describe_unreadable, write_json
from rlle.runtime.device import Compute, choose_compute
from rlle.runtime.events import log, progress
from rlle.runtime.files import check_outputs
from rlle.workflows.checks import load_for_scoring

_MOST_POOLED = 0.2


def drift(*sources: PathLike, **options: Unpack[DriftOptions]) -> Document:
    """Compare a batch of images with the model's calibration images, and return the report.

    Its `drift` is true if the images are less familiar. A change in the classes' shares alone is no drift.
    """
    settings = DriftSettings.checked(options)
    path = model_path(settings.model)
    check_outputs([settings.output], inputs=[path, *sources])
    batch = open_sources(sources)
    compute = choose_compute(settings)
    checkpoint = load_for_scoring(path, settings, compute, gated=True)
    calibration = checkpoint.calibration
    assert calibration is not None
    novelty, predicted, unreadable = _scan(batch.fetched(), checkpoint, compute)

    reference, reference_classes = calibration.scores["novelty"].numpy(), calibration.predicted.numpy()
    stranger = unfamiliarity(reference, reference_classes, novelty, predicted)
    if stranger.least_p_value >= settings.level:
        raise InputError(
            f"{batch.name} is too small to show drift at --level {settings.level:g}: its {len(novelty)} images could "
            f"give a p-value of {stranger.least_p_value:.2g} at best. Test more at once, or use `rlle score`."
        )
    if stranger.pooled > _MOST_POOLED:
        log.warning(
            "%.0f%% of the batch is of classes with hardly any calibration images, so a change of class mix can look "
            "like drift. Run `rlle calibrate` with more.",
            100 * stranger.pooled,
        )
    mix, classes = class_mix(reference_classes, predicted), checkpoint.classifier.classes
    before, after = (np.bincount(each, minlength=len(classes)) / len(each) for each in (reference_classes, predicted))
    report = describe_run(checkpoint.metadata, path, compute) | {
        "targets": {"level": settings.level, "false_alarm": settings.false_alarm},
        "source": batch.name,
        "n": len(novelty),
        "drift": stranger.p_value <= settings.level,
        "effect_size": stranger.effect_size,
        "p_value": stranger.p_value,
        "unknown": float((novelty > calibration.novelty_threshold(settings.false_alarm)).mean()),
        "class_mix": {
            "changed": mix.p_value <= settings.level,
            **asdict(mix),
            "shares": {
                name: {"calibration": then, "batch": now}
                for name, then, now in zip(classes, before.tolist(), after.tolist(), strict=True)
                if then or now
            },
        },
        "unreadable": describe_unreadable(unreadable),
    }
    if settings.output:
        write_json(report, Path(settings.output))
    return report


def _scan(batch: Source, checkpoint: Checkpoint, compute: Compute) -> tuple[np.ndarray, np.ndarray, list[Unreadable]]:
    """Return each readable image's novelty and predicted class. Nothing else is kept, so the batch may be huge."""
    novelty: list[float] = []
    predicted: list[int] = []
    extractor = Extractor(checkpoint.classifier, compute)

    def measure(part: Batch, features: Tensor) -> tuple[list[float], list[int], list[Unreadable]]:
        prediction = checkpoint.predict(features)
        failures = [Unreadable(item.path, error) for item, error in zip(part.items, part.errors, strict=True) if error]
        return prediction.novelty.tolist(), prediction.labels.tolist(), failures

    with closing(extractor.stream(batch, measure)) as parts, progress("Scoring", None) as advance:
        for scores, labels, failures in parts:
            novelty += scores
            predicted += labels
            for failure in failures:
                extractor.leave_out(failure)
            advance(len(scores) + len(failures))
    if not novelty:
        raise InputError(f"No readable images in {batch.name}, so there is nothing to compare.")
    return np.array(novelty), np.array(predicted), list(extractor.unreadable)
