"""`rlle select`."""

from typing import Unpack

from rlle.config import PathLike, ScoreOptions, SelectSettings, model_path
from rlle.core.calibration import decide
from rlle.core.selection import most_informative
from rlle.data.opening import open_sources
from rlle.errors import InputError
from rlle.models.features import Extractor
from rlle.reports.rows import Score, scored_rows
from rlle.runtime.device import choose_compute
from rlle.runtime.events import log
from rlle.workflows.checks import load_for_scoring, require_images


def select(*sources: PathLike, n: int, **options: Unpack[ScoreOptions]) -> list[Score]:
    """Return the rows of the `n` images most worth labelling, by falling epistemic uncertainty, without near-copies.

    A row with an `error` follows them for each image that can't be read.
    """
    settings = SelectSettings.checked({"n": n, **options})
    pool = open_sources(sources)
    compute = choose_compute(settings)
    checkpoint = load_for_scoring(model_path(settings.model), settings, compute)
    if checkpoint.classifier.heads.count == 1:
        raise InputError("This model has one head, so it has no epistemic uncertainty. Finetune it with --heads 10.")
    extractor = Extractor(checkpoint.classifier, compute)
    everything = require_images(extractor.extract(list(pool), "Images"), pool.name)
    distinct = everything.without_repeats()

    epistemic, landmarks = checkpoint.predict(distinct.values).uncertainty.epistemic, checkpoint.landmarks
    rows = most_informative(epistemic, distinct.values, settings.n, landmarks.anchors if landmarks else None)
    if len(rows) < settings.n:
        log.warning("Without near-copies, %s holds only %d images.", pool.name, len(rows))
    prediction = checkpoint.predict(distinct.values[rows])
    decisions = decide(prediction, checkpoint.calibration, false_alarm=settings.false_alarm, coverage=settings.coverage)
    paths = [distinct.items[row].path for row in rows]
    return [
        *scored_rows(paths, prediction, decisions, checkpoint.classifier.classes, settings.top_k),
        *(Score(path=failure.path, error=failure.error) for failure in extractor.unreadable),
    ]
