"""`teach`, from top to bottom: new heads on the same backbone, for the model's images and the new ones together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.metadata import Step, TrainingRecord
from rlle.checkpoints.table import FITTED, ImageTable, Role
from rlle.checkpoints.whereabouts import located
from rlle.data.groups import require_some_group
from rlle.data.items import Item
from rlle.errors import InputError, listing
from rlle.finetuning.data_checks import warn_of_thin_classes
from rlle.finetuning.finding import Places, remember_places
from rlle.finetuning.fit import Fitted, fit_and_calibrate
from rlle.finetuning.forgetting import rows_to_forget, without_images
from rlle.finetuning.lesson import Lesson, classes_after, compare_with, read_lesson, with_lesson
from rlle.finetuning.lesson_groups import regrouped, with_groups
from rlle.finetuning.patches import with_changed_bank
from rlle.finetuning.recall import complete_table, training_record
from rlle.finetuning.start import with_untrained_heads
from rlle.finetuning.training.schedule import settings_for_teaching
from rlle.inference.scorer import Scorer
from rlle.models.members import members_of
from rlle.runtime.events import log
from rlle.settings import Novelty


@dataclass(frozen=True)
class Taught:
    lesson: Lesson
    before: ImageTable
    """The table of the model that was taught."""
    model: Checkpoint
    """The one to save."""
    fitted: Fitted | None = None
    """None if no head had to change."""


@dataclass(frozen=True)
class Request:
    items: Sequence[Item]
    """The lesson. Those without a label are examples of unknowns."""
    exact: bool = False
    forget: Sequence[str] = ()
    groups: str | None = None
    """The column or the pattern that names the groups; by default the model's own."""


def teach_model(scorer: Scorer, request: Request, places: Places) -> Taught:
    """Change the table of the scorer's model, and fit and calibrate new heads.

    `places` says where the model's earlier images are, should their features not be in its file.
    """
    old = scorer.checkpoint
    record = training_record(old, places.model)
    settings = record.head_settings
    assert settings is not None
    _check(old, request, places)

    # 1. Find what the lesson changes in the model's table.
    remember_places(old, places.model)
    before = complete_table(old, places, scorer.extractor)
    forgotten = rows_to_forget(request.forget, before, scorer.compute.workers) if request.forget else []
    table = without_images(before, forgotten) if forgotten else before
    rule = request.groups or record.groups
    if rule != record.groups:
        table = regrouped(located(table), rule)
    given = read_lesson(request.items, table, scorer.extractor, exact=request.exact)
    gone = {row.digest for row in forgotten}
    lesson = replace(compare_with(table, [row for row in given if row.digest not in gone], old), forgotten=forgotten)
    if not lesson.rows and not forgotten:
        return Taught(lesson, before, _with_checked_labels(old, lesson))
    lesson = replace(lesson, rows=with_groups(lesson.rows, table, rule, old.classifier.heads.features))

    # 2. Add it.
    table = with_lesson(table, lesson, old, holdout=settings.holdout, seed=settings.seed).with_new_heads()
    classes = classes_after(table, old)
    if old.kind.learns_labels:
        warn_of_thin_classes(Counter(row.label for row in table.training_samples if row.label))

    # 3. Fit new heads. The old ones know images that calibrate, and labels that have since been corrected.
    novelty = _novelty(old, table)
    updated = _record(record, table, places, rule, novelty)
    was_own_split = old.calibration_data in (None, record.data)
    model = replace(
        with_untrained_heads(old, classes, settings.heads, settings.seed),
        novelty=novelty,
        calibration=old.calibration,
        calibration_precision=old.calibration_precision,
        calibration_data=places.val or (updated.data if was_own_split else old.calibration_data),
        training=updated,
        history=(*old.history, _step(old, lesson)),
    )
    model, table = with_changed_bank(old, model, table, lesson.rows, scorer.extractor, places)
    settings = settings_for_teaching(settings, record.head_training, len(table.training_samples))
    taught = {row.digest for row in lesson.rows}
    trial = [row for row in table.having(*FITTED) if row.digest in taught]
    if model.bank:  # An image whose file is gone could not be compared with the bank.
        trial = [row for row in trial if row.strangeness is not None]
    fitted = fit_and_calibrate(model, table, settings, scorer.compute.device, trial=trial)
    return Taught(lesson, before, fitted.calibrated.checkpoint, fitted)


def _check(model: Checkpoint, request: Request, places: Places) -> None:
    if len(members_of(model.classifier)) > 1:
        raise InputError(f"{places.model} is a deep ensemble, which can't be taught. Run `rlle finetune` again.")
    if request.groups:
        require_some_group(request.items, request.groups)
    if not model.kind.learns_labels and any(item.label for item in request.items):
        log.warning("This model keeps its pretrained layer, so labelled images count as known, whatever their class.")


def _with_checked_labels(model: Checkpoint, lesson: Lesson) -> Checkpoint:
    """No answer of the model changes, and so neither does its id."""
    if not lesson.checked or model.table is None:
        return model
    rows = (replace(row, checked=True) for each in lesson.checked if (row := model.table.get(each.digest)))
    return model.with_table(model.table.put(rows)).with_step(_step(model, lesson)).standing_for(model.file)


def _novelty(old: Checkpoint, table: ImageTable) -> Novelty:
    if old.novelty not in ("fused", "guided"):
        return old.novelty
    return "guided" if table.having(Role.UNKNOWN) else "fused"


def _record(old: TrainingRecord, table: ImageTable, places: Places, rule: str, novelty: Novelty) -> TrainingRecord:
    settings = old.settings | {"novelty": novelty, "groups": rule or None}
    if places.train:
        settings["data"] = places.train[0] if len(places.train) == 1 else list(places.train)
    update = {
        "data": listing(places.train, 3) or old.data,
        "repulsion": {name: len(rows) for name, rows in table.repulsion.items()},
        "settings": settings,
        "head_training": None,  # The heads are new.
        "trained_backbone": old.backbone_saw_images,
    }
    return old.model_copy(update=update)


def _step(old: Checkpoint, lesson: Lesson) -> Step:
    added = {"images": len(lesson.rows) - lesson.examples, "corrected": lesson.corrected, "unknown": lesson.examples}
    added |= {name: len(rows) for name, rows in (("checked", lesson.checked), ("forgotten", lesson.forgotten)) if rows}
    return Step(command="teach", parent=old.id, added=added, new_classes=tuple(lesson.new_classes))
