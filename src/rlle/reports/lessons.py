"""What `teach` changed, measured on images whose groups the heads in question did not fit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.table import Role, Row
from rlle.core.paired import gain_across_groups
from rlle.core.verdicts import find_thresholds
from rlle.data.names import canonical
from rlle.finetuning.lesson import Lesson
from rlle.finetuning.rows import features_of, strangeness_of_rows
from rlle.finetuning.teaching import Taught
from rlle.reports import schema
from rlle.reports.documents import describe_threshold
from rlle.settings import DEFAULT_FALSE_ALARM, Targets

# An interval that is wider than this, and holds both a gain and a loss, tells nothing.
_WIDEST_TIE = 0.2


class Answer(NamedTuple):
    label: str
    is_unknown: bool

    def is_right_for(self, row: Row) -> bool:
        return self.is_unknown if row.role == Role.UNKNOWN else self.label == row.label


Answers = Mapping[bytes, Answer]


def taught_section(old: Checkpoint, lesson: Lesson) -> schema.Taught:
    return {
        "images": len(lesson.rows) - lesson.examples,
        "corrected": lesson.corrected,
        "unknown": lesson.examples,
        "checked": len(lesson.checked),
        "forgotten": len(lesson.forgotten),
        "mistakes": _mistakes(old, lesson),
        "new_classes": lesson.new_classes,
    }


def _mistakes(old: Checkpoint, lesson: Lesson) -> int:
    """Count the lesson's images to which the old model did not give the right verdict and the right label."""
    rows = [row for row in lesson.rows if not row.corrected and (old.bank is None or row.strangeness is not None)]
    if not rows or old.calibration is None:
        return len(lesson.rows)
    prediction = old.predict(features_of(rows, old.classifier.heads.features), strangeness_of_rows(rows))
    verdicts = find_thresholds(old.calibration, len(old.classifier.classes), Targets()).decide(prediction).verdicts
    labels = [canonical(old.classifier.classes[label]) for label in prediction.labels.tolist()]
    right = sum(
        verdict == "unknown" if row.role == Role.UNKNOWN else verdict == "ok" and row.label in (None, label)
        for row, verdict, label in zip(rows, verdicts or (), labels, strict=True)
    )
    return len(lesson.rows) - right


def comparison_section(old: Checkpoint, taught: Taught) -> schema.Comparisons:
    rows: list[Row] = []
    before: Answers = {}
    after: Answers = {}
    if taught.fitted:
        new = taught.fitted.calibrated
        rows = taught.fitted.unseen
        prediction = taught.fitted.prediction.by(new.checkpoint.novelty, new.calibration.scales)
        before = _earlier_answers(old, taught, rows)
        after = _answers(new.checkpoint, [row.digest for row in rows], prediction.labels, prediction.novelty)
    lesson = {row.digest for row in taught.lesson.rows}
    earlier_rows = [row for row in rows if row.digest not in lesson]
    lesson_rows = [row for row in rows if row.digest in lesson]
    if taught.fitted and not taught.fitted.calibrated.checkpoint.kind.tells_classes_apart:
        earlier_rows = []
        lesson_rows = [row for row in lesson_rows if row.role == Role.UNKNOWN]
    return {
        "accuracy": _compared([row for row in earlier_rows if row.label], before, after),
        "taught_accuracy": _compared([row for row in lesson_rows if row.label], before, after),
        "unknowns_caught": _compared([row for row in lesson_rows if row.role == Role.UNKNOWN], before, after),
    }


def unchanged_calibration_section(model: Checkpoint, targets: Targets) -> schema.CalibrationSection:
    """Describe a model that `teach` left alone. Its file holds too little of the probabilities for most figures."""
    calibration = model.calibration
    assert calibration is not None
    outcomes = calibration.outcomes
    accuracy = None
    ok_error = None
    limits = find_thresholds(calibration, len(model.classifier.classes), targets).nonconformity
    ok = calibration.are_ok(targets.false_alarm, limits)
    if outcomes and limits is not None and model.kind.tells_classes_apart:
        correct = outcomes.are_right
        accuracy = correct.double().mean().item()
        ok_error = (~correct[ok]).double().mean().item() if ok.any() else None
    return {
        "n": len(calibration),
        "accuracy": accuracy,
        "nll": None,
        "ece": None,
        "brier": None,
        "aurc": None,
        "nll_raw": None,
        "ece_raw": None,
        "temperature": calibration.temperature,
        "novelty_threshold": describe_threshold(calibration, targets.false_alarm),
        "ok_share": ok.double().mean().item(),
        "ok_error": ok_error,
        "trained_on": None,
    }


def _compared(rows: Sequence[Row], before: Answers, after: Answers) -> schema.BeforeAndAfter:
    """Compare on the images that both models answer for. If there are none, give the new model's figure alone."""
    paired = [row for row in rows if row.digest in before]
    rows = paired or rows
    groups = [row.group for row in rows]
    old = [before[row.digest].is_right_for(row) for row in paired]
    new = [after[row.digest].is_right_for(row) for row in rows]
    gain = gain_across_groups(old, new, groups) if paired else None
    return {
        "n": len(rows),
        "before": sum(old) / len(old) if old else None,
        "after": sum(new) / len(new) if new else None,
        "groups": len(set(groups)),
        "before_count": sum(old) if old else None,
        "after_count": sum(new) if new else None,
        "change": {"value": gain.value, "low": gain.low, "high": gain.high} if gain else None,
        "too_few": gain is None or (gain.low <= 0 <= gain.high and gain.high - gain.low > _WIDEST_TIE),
    }


def _earlier_answers(old: Checkpoint, taught: Taught, rows: Sequence[Row]) -> Answers:
    """The old model answers for the groups that it never fitted. Its calibration holds its answers out of fold."""
    table = taught.before
    fitted_groups = {row.group for row in table if row.learnt_by}
    trained_on = table.trained_on
    unseen = [row for row in rows if row.group not in fitted_groups and row.digest not in trained_on]
    answers: dict[bytes, Answer] = {}
    if unseen:
        # These rows have their strangeness to the old model's bank.
        earlier = {row.digest: row for row in (*taught.lesson.rows, *table) if row.strangeness is not None}
        strangeness = strangeness_of_rows([earlier.get(row.digest, row) for row in unseen])
        prediction = old.predict(features_of(unseen, old.classifier.heads.features), strangeness)
        answers |= _answers(old, [row.digest for row in unseen], prediction.labels, prediction.novelty)
    record = old.metadata.calibration
    if old.stored_table and old.calibration and record and record.out_of_fold:
        stored = old.calibration
        answers |= _answers(old, old.stored_table.calibration_digests, stored.predicted, stored.scores["novelty"])
    return answers


def _answers(model: Checkpoint, digests: Sequence[bytes], labels: Tensor, novelty: Tensor) -> dict[bytes, Answer]:
    threshold = model.calibration.novelty_threshold(DEFAULT_FALSE_ALARM) if model.calibration else torch.inf
    names = [canonical(model.classifier.classes[label]) for label in labels.tolist()]
    return dict(zip(digests, map(Answer, names, (novelty > threshold).tolist()), strict=True))
