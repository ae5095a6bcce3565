"""`rlle select`."""

from typing import Unpack

from rlle.core.copies import representatives
from rlle.data.listing import listed
from rlle.data.opening import open_sources
from rlle.errors import InputError
from rlle.inference.rows import Score
from rlle.inference.scorer import Scorer
from rlle.runtime.events import log
from rlle.settings import SelectSettings
from rlle.settings.fields import PathLike
from rlle.settings.keywords import SelectOptions


def select(*sources: PathLike, n: int, **options: Unpack[SelectOptions]) -> list[Score]:
    """Return the rows of the `n` images most worth labelling, by falling epistemic uncertainty, without near-copies.

    A model of one class has no such uncertainty, and ranks by novelty. A row with an `error` follows
    for each image that can't be read.

    Args:
        *sources: The pool to pick from, as folders, files, globs, tables or archives.
        n: How many images to pick.
        **options: The flags of `rlle select`, with underscores for hyphens, such as `model`, the checkpoint.
    """
    settings = SelectSettings.checked({"n": n, **options})
    pool, scorer = open_sources(sources), Scorer.from_settings(settings)
    scorer.warn_of_limits()
    checkpoint = scorer.checkpoint
    by_disagreement = checkpoint.kind.tells_classes_apart
    if checkpoint.classifier.heads.count == 1 and by_disagreement:
        raise InputError("This model has one head, so it has no epistemic uncertainty. Finetune it with --heads 10.")
    distinct = scorer.features(listed(pool, labelled=False), pool.name, "Images").without_repeats()

    prediction = scorer.predict(distinct)
    worth = prediction.uncertainty.epistemic if by_disagreement else prediction.novelty
    anchors = checkpoint.landmarks.anchors if checkpoint.landmarks else None
    rows = representatives(worth, checkpoint.classifier.heads.network_features(distinct.values), settings.n, anchors)
    if len(rows) < settings.n:
        log.warning("Without near-copies, %s holds only %d images.", pool.name, len(rows))
    failures = [Score(path=path, error=error) for path, error in scorer.extractor.reader.unreadable]
    return scorer.rows(distinct.at(list(rows))) + failures
