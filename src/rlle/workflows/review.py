"""`rlle review`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from rlle.core.copies import most_informative
from rlle.data.groups import groups_where_named
from rlle.data.labels import class_counts
from rlle.data.listing import listed
from rlle.data.names import canonical
from rlle.data.opening import open_sources
from rlle.data.sources.base import Source
from rlle.errors import InputError
from rlle.finetuning.grouping import find_groups, groups_by_digest
from rlle.finetuning.label_issues import rank_labels
from rlle.finetuning.recall import Places, training_images, training_record
from rlle.finetuning.spelling import unknown_label
from rlle.inference.comparison import Comparison, compare
from rlle.inference.features import Features
from rlle.inference.rows import LabelIssue, Score
from rlle.inference.scorer import Scorer
from rlle.inference.shots import groups_of_shots
from rlle.reports.page.review import Pick, Review, write_review
from rlle.runtime.events import log
from rlle.runtime.files import check_outputs
from rlle.settings import PathLike, ReviewSettings, model_path
from rlle.settings.keywords import ReviewOptions

# With fewer named groups, a fold would take away too much of each class.
_FEWEST_GROUPS = 10


@dataclass(frozen=True)
class _Choice:
    picks: list[Pick]
    classes: list[str]
    comparisons: Iterator[Comparison]


def review(*sources: PathLike, **options: Unpack[ReviewOptions]) -> list[Score]:
    """Write a page on which to label the most novel images, and return their rows.

    With `labels`, it shows the images whose label looks wrong: of `sources` or, without any, of the model's own
    training images. Their rows have a `given_label`. A row with an `error` follows for each unreadable image.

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
        training = training_images(scorer.checkpoint, places, scorer.extractor, with_held_out=settings.labels)
    except InputError as error:
        if settings.train or pool is None:
            raise
        log.warning("The page will lack the nearest training images and the heat maps. %s", error)
        training = scorer.extractor.extract([], None)
    if pool and not settings.labels:
        choice = _most_novel(pool, training, scorer, settings.n)
    else:
        if record.backbone_saw_images:
            log.warning("This backbone has trained on its labels, which hides wrong ones. A frozen one finds more.")
        choice = _label_issues(pool, training, scorer, settings.n)
    page = Review(
        picks=choice.picks,
        classes=choice.classes,
        unknown=unknown_label([*choice.classes, *scorer.classes]),
        source=pool.name if pool else record.data,
        model=scorer.path,
        of_labels=settings.labels,
    )
    write_review(Path(settings.output), page, choice.comparisons)
    failures = [Score(path=path, error=error) for path, error in scorer.extractor.reader.unreadable]
    return [pick.row for pick in choice.picks] + failures


def _most_novel(pool: Source, training: Features, scorer: Scorer, count: int) -> _Choice:
    checkpoint = scorer.checkpoint
    images = scorer.features(listed(pool, labelled=False), pool.name, "Images").without_repeats()
    taught = checkpoint.table.trained_on if checkpoint.table else set()
    new = images.where([digest not in taught for digest in images.digests])
    if len(new) < len(images):
        log.info("Leaving out %d images that the model has already learnt from.", len(images) - len(new))
    if not len(new):
        raise InputError(f"The model has learnt from every image of {pool.name}. To check their labels, add --labels.")

    novelty = scorer.predict(new).novelty
    anchors = checkpoint.landmarks.anchors if checkpoint.landmarks else None
    groups = groups_of_shots(new, novelty, count, scorer)
    features = checkpoint.classifier.heads.network_features(new.values)
    shown = new.at(most_informative(novelty, features, count, anchors, groups))
    if len(shown) < min(count, len(new)):
        log.info("Showing %d of %d images. The others are near-copies, or of the same groups.", len(shown), len(new))

    rows = scorer.rows(shown)
    rankings = scorer.predict(shown).log_probs.argsort(dim=1, descending=True, stable=True).tolist()
    explanations = scorer.explain(shown)
    picks = [
        Pick(row=row, digest=digest, ranking=ranking, parts=explanation.parts)
        for row, digest, ranking, explanation in zip(rows, shown.digests, rankings, explanations, strict=True)
    ]
    return _Choice(picks, scorer.classes, compare(shown, training, scorer, explanations=explanations))


def _label_issues(pool: Source | None, training: Features, scorer: Scorer, count: int) -> _Choice:
    """Choose the images that the others would give another label, each once, the most doubtful first."""
    name = pool.name if pool else "The model's data"
    checked = scorer.features(listed(pool, scorer.classes), name, "Images") if pool else training
    if not class_counts(checked.items):
        raise InputError(f"{name} has no labels to check. Put each class in a subfolder, or name a table.")
    labels = _labels_by_digest(checked)
    others = zip(training.digests, training.items, strict=True)
    images = checked + training.where([digest not in labels and item.label is not None for digest, item in others])
    classes = sorted(class_counts(images.items))
    if len(classes) < 2:
        raise InputError(
            f"{name} has only one class, {classes[0]}, so there is no other label that an image could have. "
            "To see the most unusual images of a source, name it, and leave out --labels."
        )
    groups = _fold_groups(images, scorer)
    suspects = rank_labels(images, classes, groups)

    picks: dict[bytes, Pick] = {}
    shown = []
    for row, log_probs in zip(suspects.rows, suspects.log_probs, strict=True):
        item = images.items[row]
        digest = images.digests[row]
        given = canonical(str(item.label))
        guess = classes[int(log_probs.argmax())]
        # Of an image that is there under two labels, at least one copy disagrees with the guess.
        if row >= len(checked) or guess == given or digest in picks:
            continue
        issue = LabelIssue(path=item.path, label=guess, confidence=float(log_probs.max().exp()), given_label=given)
        ranking = log_probs.argsort(descending=True, stable=True).tolist()
        picks[digest] = Pick(row=issue, digest=digest, ranking=ranking, given_labels=sorted(labels[digest]))
        shown.append(row)
        if len(shown) == count:
            break
    if not shown:
        log.info("No label looks wrong.")
    return _Choice(list(picks.values()), classes, compare(images.at(shown), images, scorer, groups=groups))


def _labels_by_digest(images: Features) -> dict[bytes, set[str]]:
    labels: dict[bytes, set[str]] = {}
    for digest, item in zip(images.digests, images.items, strict=True):
        labels.setdefault(digest, set()).add(canonical(str(item.label)))
    return labels


def _fold_groups(images: Features, scorer: Scorer) -> dict[bytes, bytes]:
    """Keep the shots of one part in one fold, or they would vouch for each other's wrong label."""
    checkpoint = scorer.checkpoint
    rule = checkpoint.training.groups if checkpoint.training else ""
    named = {}
    for item, digest, group in zip(images.items, images.digests, groups_where_named(images.items, rule), strict=True):
        # A rule may name a column, which only the table of the model's own images remembers.
        row = checkpoint.table.get(digest) if rule and checkpoint.table else None
        if row:
            named[item.path] = row.group
        elif group:
            named[item.path] = group
    if len(set(named.values())) >= _FEWEST_GROUPS:
        return groups_by_digest([images], named)
    return find_groups(images, images.at([]), scorer.checkpoint.classifier)
