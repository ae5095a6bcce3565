"""`rlle score`."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Unpack

from rlle.config import DEFAULT_COVERAGE, DEFAULT_FALSE_ALARM, PathLike, RuntimeOptions, ScoreSettings, model_path
from rlle.core.calibration import decide
from rlle.data.opening import open_source
from rlle.data.sources.base import Source
from rlle.errors import EmptySourceError, InputError, listing
from rlle.models.checkpoint import Checkpoint
from rlle.models.features import Extractor
from rlle.reports.rows import Score, scored_rows
from rlle.runtime.device import Compute, choose_compute
from rlle.runtime.events import log, progress
from rlle.workflows.checks import load_for_scoring


def score(
    *sources: PathLike,
    model: PathLike | None = None,
    false_alarm: float = DEFAULT_FALSE_ALARM,
    coverage: float = DEFAULT_COVERAGE,
    top_k: int | None = None,
    bit_depth: int | None = None,
    **runtime: Unpack[RuntimeOptions],
) -> Generator[Score, None, None]:
    """Yield one row per image of `sources`, in a stable order, as the images are scored.

    Bad arguments raise at once. An image that can't be read gets a row with an `error` instead.
    """
    settings = ScoreSettings.checked(
        {"false_alarm": false_alarm, "coverage": coverage, "top_k": top_k, "bit_depth": bit_depth, **runtime}
    )
    if not sources:
        raise InputError("Nothing to score. Name a folder or a file of images.")
    opened = _open_all(sources)
    compute = choose_compute(settings)
    checkpoint = load_for_scoring(model_path(model), settings, compute)
    if (
        (training := checkpoint.training)
        and training.data_set == "digits"
        and any(each.builtin != "digits" for each in opened)
    ):
        log.warning(
            "This model was trained on the built-in digits, and knows nothing else. To train on your own images, "
            "one subfolder per class, run `rlle finetune --backbone %s --data FOLDER`.",
            checkpoint.classifier.origin.requested,
        )
    # Data sets download here, where progress shows and Ctrl-C cleans up, and not on the thread that reads ahead.
    opened = [replace(each, items=iter(list(each))) if each.builtin else each for each in opened]
    return _rows(opened, checkpoint, settings, compute)


def _open_all(sources: Sequence[PathLike]) -> list[Source]:
    """A shell's `photos/*` may name notes and empty folders too, so one source with images is enough."""
    opened, empty = [], []
    for source in sources:
        try:
            opened.append(open_source(source))
        except EmptySourceError as error:
            empty.append((source, error))
    if not opened:
        raise empty[0][1]
    if empty:
        log.warning("No images in %s.", listing(str(source) for source, _ in empty))
    return opened


def _rows(
    sources: Sequence[Source], checkpoint: Checkpoint, settings: ScoreSettings, compute: Compute
) -> Generator[Score, None, None]:
    classifier = checkpoint.classifier
    live = any(source.live for source in sources)
    batches = Extractor(classifier, compute).stream(chain(*sources), live=live)
    seen = 0
    with closing(batches), progress("Scoring", None) as advance:
        for batch, features in batches:
            prediction = checkpoint.predict(features)
            decisions = decide(
                prediction, checkpoint.calibration, false_alarm=settings.false_alarm, coverage=settings.coverage
            )
            outcomes = list(zip((item.path for item in batch.items), batch.errors, strict=True))
            readable = [path for path, error in outcomes if error is None]
            rows = scored_rows(readable, prediction, decisions, classifier.classes, settings.top_k)
            yield from (next(rows) if error is None else Score(path=path, error=error) for path, error in outcomes)
            seen += len(outcomes)
            advance(len(outcomes))
    if not seen:
        raise InputError("No paths arrived on standard input. Pipe in one image path per line.")
