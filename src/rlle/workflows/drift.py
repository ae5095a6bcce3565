"""`rlle drift`."""

from contextlib import closing
from typing import Unpack

import numpy as np

from rlle.core.drift import unfamiliarity
from rlle.data.opening import open_sources
from rlle.data.outputs import check_outputs
from rlle.data.sources.base import Source
from rlle.errors import InputError
from rlle.inference.limits import require_verdicts, warn_of_precision
from rlle.inference.scorer import Scorer
from rlle.reports.documents import describe_unreadable, header, write_json
from rlle.reports.drift import drift_section
from rlle.reports.schema import DriftReport
from rlle.runtime.events import log, progress
from rlle.settings import DriftSettings, model_path
from rlle.settings.fields import PathLike
from rlle.settings.keywords import DriftOptions

_MOST_POOLED = 0.2


def drift(*sources: PathLike, **options: Unpack[DriftOptions]) -> DriftReport:
    """Compare a batch of images with the model's calibration images, and return the report.

    Its `drift` is true if the images are less familiar. A change in the classes' shares alone is no drift.

    Args:
        *sources: The batch, as folders, files, globs, tables or archives. It needs no labels.
        **options: The flags of `rlle drift`, with underscores for hyphens. The main ones are `model`, the checkpoint,
            and `level`, the share of unchanged batches that may be called drift.
    """
    settings = DriftSettings.checked(options)
    batch = open_sources(sources)
    check_outputs([settings.output], inputs=[model_path(settings.model), *sources])
    scorer = Scorer.from_settings(settings)
    calibration = scorer.checkpoint.calibration
    require_verdicts(len(calibration or ()), settings.false_alarm)
    assert calibration is not None
    warn_of_precision(scorer.checkpoint, scorer.compute.precision)
    novelty, predicted = _scan(batch.fetched(), scorer)

    reference, reference_classes = calibration.scores["novelty"].numpy(), calibration.predicted.numpy()
    shift = unfamiliarity(reference, reference_classes, novelty, predicted)
    if shift.least_p_value >= settings.level:
        raise InputError(
            f"{batch.name} is too small to show drift at --level {settings.level:g}: its {len(novelty)} images could "
            f"give a p-value of {shift.least_p_value:.2g} at best. Test more at once, or use `rlle score`."
        )
    if shift.pooled > _MOST_POOLED:
        log.warning(
            "%.0f%% of the batch is of classes with hardly any calibration images, so a change of class mix can look "
            "like drift. Run `rlle calibrate` with more.",
            100 * shift.pooled,
        )
    targets = {"level": settings.level, "false_alarm": settings.false_alarm}
    report: DriftReport = {
        **header(scorer.checkpoint, scorer.path, scorer.compute, **targets),
        "source": batch.name,
        **drift_section(shift, calibration, scorer.classes, novelty, predicted, **targets),
        "unreadable": describe_unreadable(scorer.extractor.reader),
    }
    write_json(report, settings.output)
    return report


def _scan(batch: Source, scorer: Scorer) -> tuple[np.ndarray, np.ndarray]:
    """Return each readable image's novelty and predicted class. Nothing else is kept, so the batch may be huge."""
    novelty, predicted, index = [], [], {name: position for position, name in enumerate(scorer.classes)}
    failures = []
    with closing(scorer.stream(batch)) as batches, progress("Scoring", None) as advance:
        for row in (row for rows in batches for row in rows):
            if row.label is None:
                failures.append((row.path, str(row.error)))
            else:
                novelty.append(row.novelty)
                predicted.append(index[row.label])
            advance(1)
    scorer.extractor.reader.leave_out(failures)
    if not novelty:
        raise InputError(f"No readable images in {batch.name}, so there is nothing to compare.")
    return np.array(novelty), np.array(predicted)
