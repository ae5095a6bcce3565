"""`rlle review`."""

from pathlib import Path
from typing import Unpack

from rlle.checkpoints.whereabouts import remember
from rlle.data.labels import unknown_label
from rlle.data.opening import open_sources
from rlle.data.outputs import check_outputs
from rlle.errors import InputError
from rlle.finetuning.finding import Places
from rlle.finetuning.recall import training_images, training_record
from rlle.inference.rows import Score
from rlle.inference.scorer import Scorer
from rlle.reports.page.choosing import choose_labelled, choose_new
from rlle.reports.page.picks import Learner, Review
from rlle.reports.page.review import write_review
from rlle.runtime.events import log
from rlle.settings import ReviewSettings, model_path
from rlle.settings.fields import PathLike
from rlle.settings.keywords import ReviewOptions


def review(*sources: PathLike, **options: Unpack[ReviewOptions]) -> list[Score]:
    """Write a page on which to label the images that the model may have wrong, and return their rows.

    With `labels`, it shows the images that were set aside, and those whose label looks wrong: of `sources` or, without
    any, of the model's own. Their rows have a `given_label`. A row with an `error` follows for each unreadable image.

    Args:
        sources: The images to choose from, as for `score`.
        options: Those of `rlle review`, with underscores for hyphens, such as `model`, `n`, `labels` and `output`.
    """
    settings = ReviewSettings.checked(options)
    if not sources and not settings.labels:
        raise InputError("Name the images to review, or add --labels to check those that the model trained on.")
    pool = open_sources(sources, "train" if settings.labels else None) if sources else None
    check_outputs([settings.output], inputs=[model_path(settings.model), *sources, *settings.train])
    scorer = Scorer.from_settings(settings)
    record, places = training_record(scorer.checkpoint, scorer.path), Places(scorer.path, settings.train)
    scorer.warn_of_limits()
    if pool and pool.builtin:
        log.warning("The images of %s are not files, so `rlle teach` will not find those in labels.csv.", pool.name)

    try:
        training = training_images(scorer.checkpoint, places, scorer.extractor, with_unused=settings.labels)
    except InputError as error:
        if settings.train or pool is None:
            raise
        log.warning("The page will lack the nearest training images and the heat maps. %s", error)
        training = scorer.extractor.extract([], None)
    choice = choose_new(pool, training, scorer, settings.n) if pool and not settings.labels else None
    of_labels = choice is None
    if choice is None:
        if record.backbone_saw_images and scorer.checkpoint.kind.tells_classes_apart:
            log.warning("This backbone has trained on its labels, which hides wrong ones. A frozen one finds more.")
        if not settings.labels:  # The source was the model's own.
            pool = None
            training = training_images(scorer.checkpoint, places, scorer.extractor, with_unused=True)
        choice = choose_labelled(pool, training, scorer, settings.n)
    page = Review(
        picks=choice.picks,
        tally=choice.tally,
        classes=choice.classes,
        unknown=unknown_label([*choice.classes, *scorer.classes]),
        source=pool.name if pool else record.data,
        model=_learner(scorer),
        of_labels=of_labels,
    )
    write_review(Path(settings.output), page, choice.comparisons)
    remember((pick.digest, pick.row.path) for pick in choice.picks)
    failures = [Score(path=path, error=error) for path, error in scorer.extractor.reader.unreadable]
    return [pick.row for pick in choice.picks] + failures


def _learner(scorer: Scorer) -> Learner:
    model = scorer.checkpoint
    return Learner(
        path=scorer.path,
        lineage=[model.id, *(step.parent for step in model.history if step.parent)],
        lessons={row.digest: row.label for row in model.table or () if row.is_a_lesson},
        learns_classes=model.kind.learns_labels,
    )
