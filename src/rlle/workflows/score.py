"""`rlle score`."""

from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import Unpack

from rlle.data.opening import open_sources
from rlle.data.sources.base import Source
from rlle.errors import InputError
from rlle.inference.rows import Score
from rlle.inference.scorer import Scorer
from rlle.runtime.events import log, progress
from rlle.settings import DEFAULT_BACKBONE, ScoreSettings
from rlle.settings.fields import PathLike
from rlle.settings.keywords import ScoreOptions


def score(*sources: PathLike, **options: Unpack[ScoreOptions]) -> Generator[Score, None, None]:
    """Yield one row per image of `sources`, in a stable order, as the images are scored.

    Bad arguments raise at once. An image that can't be read gets a row with an `error` instead. For images in memory,
    or many calls, use `Scorer`.

    Args:
        *sources: The images, as folders, files, globs, tables or archives.
        **options: The flags of `rlle score`, with underscores for hyphens. The main ones are `model`, the checkpoint;
            `false_alarm`, the share of normal images that may be `unknown`; and `max_error`, the share of `ok`
            images that may be wrong.
    """
    settings = ScoreSettings.checked(options)
    images, scorer = open_sources(sources), Scorer.from_settings(settings)
    scorer.warn_of_limits()
    if (training := scorer.checkpoint.training) and training.data_set == "digits" and images.builtin != "digits":
        log.warning(
            "This model was trained on the built-in digits, and knows nothing else. To train on your own images, "
            "one subfolder per class, run `rlle finetune --backbone %s --data FOLDER`.",
            DEFAULT_BACKBONE,
        )
    return _rows(scorer, images.fetched(), *settings.shard or (0, 1))


def _rows(scorer: Scorer, images: Source, index: int, shards: int) -> Generator[Score, None, None]:
    batches, seen = scorer.stream(islice(images, index, None, shards), live=images.live), 0
    with closing(batches), progress("Scoring", None) as advance:
        for rows in batches:
            yield from rows
            seen += len(rows)
            advance(len(rows))
    if not seen and index:
        log.info("Shard %d/%d is empty: there are fewer images than shards.", index, shards)
    elif not seen:
        raise InputError("No paths arrived on standard input. Pipe in one image path per line.")
