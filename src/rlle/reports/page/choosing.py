"""Choose the images for the page of `review`: new ones that the model may have wrong, or labelled ones to check."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from rlle.checkpoints.table import ImageTable, Role
from rlle.core.copies import representatives
from rlle.core.reviewing import in_order_of_worth, worth_of
from rlle.data.groups import groups_where_named
from rlle.data.labels import class_counts, with_label
from rlle.data.listing import listed
from rlle.data.names import canonical
from rlle.data.sources.base import Source
from rlle.errors import InputError
from rlle.finetuning.grouping import find_groups, groups_by_digest
from rlle.finetuning.label_issues import rank_labels
from rlle.inference.comparison import Comparison, compare
from rlle.inference.features import Features
from rlle.inference.rows import LabelIssue
from rlle.inference.scorer import Scorer
from rlle.inference.shots import groups_of_shots
from rlle.reports.page.picks import Pick, Tally, Why
from rlle.runtime.events import log

# With fewer named groups, a fold would take away too much of each class.
_FEWEST_GROUPS = 10


@dataclass(frozen=True)
class Choice:
    picks: list[Pick]
    tally: Tally
    classes: list[str]
    comparisons: Iterator[Comparison]


@dataclass(frozen=True)
class _Suspect:
    row: int
    why: Why
    log_probs: torch.Tensor  # [classes]


def choose_new(pool: Source, training: Features, scorer: Scorer, count: int) -> Choice | None:
    """Return None if the source is what a model of one class has learnt from, whose strangest images are then due."""
    checkpoint = scorer.checkpoint
    items = listed(pool, labelled=False)
    images = scorer.features(items, pool.name, "Images")
    table = checkpoint.table or ImageTable()
    answered = {row.digest for row in table if row.label or row.learnt_by or row.is_a_lesson}
    fresh = images.where([digest not in answered for digest in images.digests])
    if len(fresh) < len(images):
        log.info("Leaving out %d images that the model already has.", len(images) - len(fresh))
    if not len(fresh):
        lessons = {row.digest for row in table if row.is_a_lesson or row.role == Role.UNKNOWN}
        if checkpoint.kind.tells_classes_apart or lessons.issuperset(images.digests):
            raise InputError(f"The model already has every image of {pool.name}. To check their labels, add --labels.")
        return None

    new = fresh.without_repeats()
    scored = scorer.score_set(new, pool.name)
    assert scored.decisions.p_values is not None
    features = checkpoint.classifier.heads.network_features(new.values)
    sides = in_order_of_worth(
        scored.prediction.novelty, scored.decisions.p_values, features, scorer.settings.false_alarm
    )
    worth = worth_of(sides)
    anchors = checkpoint.landmarks.anchors if checkpoint.landmarks else None
    stands_for = representatives(worth, features, count, anchors, groups_of_shots(new, worth, count, scorer))
    shown = new.at(list(stands_for))
    paths = _paths_by_digest(fresh)

    explanations = scorer.explain(shown)
    picks = [
        Pick(
            row=score,
            digest=new.digests[row],
            why=sides[row],
            ranking=scored.prediction.log_probs[row].argsort(descending=True, stable=True).tolist(),
            parts=explanation.parts,
            shots=[path for each in (row, *others) for path in paths[new.digests[each]]][1:],
        )
        for (row, others), score, explanation in zip(stands_for.items(), scorer.rows(shown), explanations, strict=True)
    ]
    left = len(fresh) - sum(1 + len(pick.shots) for pick in picks)
    if left:
        log.info("Showing %d of %d images. For more, raise -n.", len(picks), len(fresh))
    elif len(picks) < len(fresh):
        log.info("Showing %d of %d images. The others are near-copies, or of the same groups.", len(picks), len(fresh))
    tally = Tally(files=len(items), known=len(images) - len(fresh), unreadable=len(items) - len(images), others=left)
    return Choice(picks, tally, scorer.classes, compare(shown, training, scorer, explanations=explanations))


def choose_labelled(pool: Source | None, training: Features, scorer: Scorer, count: int) -> Choice:
    """Choose the strays, and then the most doubtful labels or, with one class, the strangest images."""
    name = pool.name if pool else "The model's data"
    items = listed(pool, scorer.classes) if pool else training.items
    if len(scorer.classes) == 1 and pool and not class_counts(items):
        items = with_label(items, scorer.classes[0])
    if not class_counts(items):
        raise InputError(f"{name} has no labels to check. Put each class in a subfolder, or name a table.")
    checked = scorer.features(items, name, "Images") if pool else training
    labels = _labels_by_digest(checked)
    others = zip(training.digests, training.items, strict=True)
    images = checked + training.where([digest not in labels and item.label is not None for digest, item in others])
    classes = sorted(class_counts(images.items))
    groups = _fold_groups(images, scorer)
    suspects = _doubted(images, classes, groups) if len(classes) > 1 else _strangest(checked, scorer)

    table = scorer.checkpoint.table or ImageTable()
    strays = {row.digest for row in table.having(Role.STRAY)}
    answered = {row.digest for row in table if row.is_a_lesson and {row.label} == labels.get(row.digest)}
    due: dict[bytes, _Suspect] = {}
    for suspect in sorted(suspects, key=lambda suspect: images.digests[suspect.row] not in strays):
        digest = images.digests[suspect.row]
        if suspect.row >= len(checked) or digest in answered:
            continue
        # Of an image that is there under two labels, at least one copy disagrees with the guess.
        agrees = classes[int(suspect.log_probs.argmax())] == canonical(str(images.items[suspect.row].label))
        if digest in strays:
            due.setdefault(digest, replace(suspect, why="stray"))
        elif suspect.why == "unusual" or not agrees:
            due.setdefault(digest, suspect)
    if not due:
        log.info("No label looks wrong.")

    shown = list(due.values())[:count]
    paths = _paths_by_digest(checked)
    picks = [_labelled_pick(suspect, images, classes, labels, paths) for suspect in shown]
    known = sum(digest in answered for digest in checked.digests)
    suspected = sum(len(paths[digest]) for digest in due)
    tally = Tally(
        files=len(items),
        known=known,
        unreadable=len(items) - len(checked),
        unsuspected=len(checked) - known - suspected,
        others=suspected - sum(1 + len(pick.shots) for pick in picks),
    )
    without_images = [name for name in scorer.classes if canonical(name) not in classes]
    comparisons = compare(images.at([suspect.row for suspect in shown]), images, scorer, groups=groups)
    return Choice(picks, tally, [*classes, *without_images], comparisons)


def _labelled_pick(
    suspect: _Suspect,
    images: Features,
    classes: list[str],
    labels: dict[bytes, set[str]],
    paths: dict[bytes, list[str]],
) -> Pick:
    item = images.items[suspect.row]
    digest = images.digests[suspect.row]
    ranking = suspect.log_probs.argsort(descending=True, stable=True).tolist()
    confidence = float(suspect.log_probs.max().exp())
    given = canonical(str(item.label))
    issue = LabelIssue(path=item.path, label=classes[ranking[0]], confidence=confidence, given_label=given)
    copies = list(paths[digest])
    copies.remove(item.path)
    return Pick(
        row=issue, digest=digest, why=suspect.why, ranking=ranking, given_labels=sorted(labels[digest]), shots=copies
    )


def _doubted(images: Features, classes: list[str], groups: dict[bytes, bytes]) -> list[_Suspect]:
    ranked = rank_labels(images, classes, groups)
    return [_Suspect(row, "doubted", log_probs) for row, log_probs in zip(ranked.rows, ranked.log_probs, strict=True)]


def _strangest(images: Features, scorer: Scorer) -> Sequence[_Suspect]:
    """The calibration has the novelty of the model's own images, each as a model that never saw it gave it."""
    model = scorer.checkpoint
    assert model.calibration is not None
    digests = model.stored_table.calibration_digests if model.stored_table else []
    novelty = dict(zip(digests, model.calibration.scores["novelty"].tolist(), strict=False))
    if images.strangeness is not None or model.bank is None:
        novelty = dict(zip(images.digests, scorer.predict(images).novelty.tolist(), strict=True)) | novelty
    rows = sorted(range(len(images)), key=lambda row: -novelty.get(images.digests[row], -torch.inf))
    return [_Suspect(row, "unusual", torch.zeros(1)) for row in rows]


def _paths_by_digest(images: Features) -> dict[bytes, list[str]]:
    paths = defaultdict(list)
    for digest, item in zip(images.digests, images.items, strict=True):
        paths[digest].append(item.path)
    return paths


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
