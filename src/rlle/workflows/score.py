"""`rlle score`."""

from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import Unpack

from torch import Tensor

from rlle.config import PathLike, StreamOptions, StreamSettings, model_path
from rlle.core.calibration import decide
from rlle.data.loading import Batch
from rlle.data.opening import open_sources
from rlle.data.sources.base import Source
from rlle.errors import InputError
from rlle.models.checkpoint import Checkpoint
from rlle.models.features import Extractor
from rlle.models.openvino_backbone import require_openvino
from rlle.reports.rows import Score, scored_rows
from rlle.runtime.device import Compute, choose_compute
from rlle.runtime.events import log, progress
from rlle.workflows.checks import load_for_scoring


def score(*sources: PathLike, **options: Unpack[StreamOptions]) -> Generator[Score, None, None]:
    """Yield one row per image of `sources`, in a stable order, as the images are scored.

    The options are those of `rlle score`, with underscores for hyphens. Bad arguments raise at once. An image that
    can't be read gets a row with an `error` instead.
    """
    settings = StreamSettings.checked(options)
    images = open_sources(sources)
    if settings.runtime == "openvino":
        if settings.device not in ("auto", "cpu"):
            raise InputError(f"--runtime openvino runs on the CPU. Leave out --device {settings.device}.")
        settings = settings.model_copy(update={"device": "cpu"})
        require_openvino()
    compute = choose_compute(settings)
    checkpoint = load_for_scoring(model_path(settings.model), settings, compute)
    if (training := checkpoint.training) and training.data_set == "digits" and images.builtin != "digits":
        log.warning(
            "This model was trained on the built-in digits, and knows nothing else. To train on your own images, "
            "one subfolder per class, run `rlle finetune --backbone %s --data FOLDER`.",
            checkpoint.classifier.origin.requested,
        )
    return _rows(images.fetched(), checkpoint, settings, compute)


def _rows(
    images: Source, checkpoint: Checkpoint, settings: StreamSettings, compute: Compute
) -> Generator[Score, None, None]:
    def rows_of(batch: Batch, features: Tensor) -> list[Score]:
        prediction = checkpoint.predict(features)
        decisions = decide(
            prediction, checkpoint.calibration, false_alarm=settings.false_alarm, coverage=settings.coverage
        )
        outcomes = list(zip((item.path for item in batch.items), batch.errors, strict=True))
        readable = [path for path, error in outcomes if error is None]
        rows = scored_rows(readable, prediction, decisions, checkpoint.classifier.classes, settings.top_k)
        return [next(rows) if error is None else Score(path=path, error=error) for path, error in outcomes]

    index, shards = settings.shard or (0, 1)
    extractor = Extractor(checkpoint.classifier, compute, runtime=settings.runtime)
    batches = extractor.stream(islice(images, index, None, shards), rows_of, live=images.live)
    seen = 0
    with closing(batches), progress("Scoring", None) as advance:
        for rows in batches:
            yield from rows
            seen += len(rows)
            advance(len(rows))
    if not seen and index:
        log.info("Shard %d/%d is empty: there are fewer images than shards.", index, shards)
    elif not seen:
        raise InputError("No paths arrived on standard input. Pipe in one image path per line.")
