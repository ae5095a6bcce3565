"""Keep weights that have trained on an image from calibrating on it."""

from dataclasses import dataclass, replace
from statistics import fmean

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.head_settings import HeadSettings
from rlle.checkpoints.table import ImageTable, Role
from rlle.data.names import canonical
from rlle.errors import InputError
from rlle.finetuning.fit import fingerprint_of
from rlle.finetuning.own_network import OwnHead
from rlle.finetuning.plan import Plan
from rlle.finetuning.start import with_untrained_heads
from rlle.finetuning.task import Task
from rlle.inference.features import Features
from rlle.runtime.events import log
from rlle.settings import FinetuneSettings

_FEW_ERRORS, _MANY_ERRORS = 0.03, 0.15
_LITTLE_DOUBT = 0.015


@dataclass(frozen=True)
class Ready:
    """What training starts from."""

    model: Checkpoint
    table: ImageTable
    head_settings: HeadSettings


def ready_to_train(plan: Plan, start: Checkpoint, table: ImageTable, *, own_split: bool) -> Ready:
    """Start the heads afresh if they know images that are now held out, or else let others calibrate.

    Args:
        plan: The run.
        start: The model to train.
        table: The run's images.
        own_split: rlle chose the calibration images, and not the user.
    """
    leaked = sum(bool(row.learnt_by) for row in table.having(Role.HELD_OUT))
    earlier = start.training
    # New heads can be given the same training, unless it came with the backbone's.
    repeatable = earlier.head_training if earlier and not earlier.backbone_saw_images else None
    if leaked and repeatable:
        log.info("Training the heads afresh: the old ones know %d of the images that are now held out.", leaked)
        settings = plan.head_settings.with_training(plan.head_settings.least_training.after(repeatable))
        model = with_untrained_heads(start, start.classifier.classes, plan.heads, plan.seed)
        return Ready(model, table.with_new_heads(), settings)
    if leaked:
        log.info("The heads have trained on %d of the calibration images, so those don't calibrate.", leaked)
        seen = [row for row in table.having(Role.HELD_OUT) if row.learnt_by]
        table = table.put(replace(row, role=Role.TRAINING if own_split else Role.IDLE) for row in seen)
        if not any(row.sets_threshold for row in table):
            raise InputError("This model has trained on all the calibration images. Give others with --val.")
    elif own_split and _may_have_trained_on(start, table):
        log.warning(
            "This model may have trained on the images that are now held out for calibration. If so, it will "
            "raise more false alarms than stated. Give images that it never saw with --val."
        )
    return Ready(start, table, plan.head_settings)


def require_unseen(head: OwnHead, images: Features, source: str) -> None:
    """Refuse to calibrate on images that look like the ones that the user's network was trained on.

    A network is almost never wrong on those, and less often than its own confidence says. On new images it is the
    other way round. A network that fits its training images badly finds them little more familiar than others.
    """
    probabilities = head.logits(images.values).softmax(1)
    expected_errors = 1 - probabilities.amax(1).mean().item()
    outputs = list(map(canonical, head.classes))
    given = [canonical(item.label or "") for item in images.items]
    if set(given) <= set(outputs):
        errors = fmean(
            outputs[index] != label for index, label in zip(probabilities.argmax(1).tolist(), given, strict=True)
        )
        looks_seen = errors < _FEW_ERRORS or errors < min(expected_errors, _MANY_ERRORS)
        finding = f"labels {1 - errors:.1%} of {source} rightly"
    else:
        looks_seen = not any(given) and expected_errors < _LITTLE_DOUBT
        finding = f"is {1 - expected_errors:.1%} sure of the images of {source}"
    if looks_seen:
        raise InputError(
            f"Your network {finding}, as if it had trained on them. Calibrating on such images would give several "
            "times the stated false alarms. Add --val with images that it never saw. If it never saw these, say so "
            "with --holdout 0.3."
        )


def require_val_again(settings: FinetuneSettings, task: Task) -> None:
    """Once the user's network has been retrained, its own head can no longer tell which images it knows."""
    earlier = task.earlier
    had_val = earlier.training is not None and earlier.training.settings.get("val")
    if had_val and earlier.novelty == "trained" and not (task.own_head or task.items.calibration or settings.holdout):
        raise InputError(
            f"The network in {task.continued} was trained before rlle met it, perhaps on --data. Add --val again, "
            "with images that it never saw. If it never saw --data, say so with --holdout 0.3."
        )


def _may_have_trained_on(start: Checkpoint, table: ImageTable) -> bool:
    earlier = start.training
    has_own_weights = start.classifier.origin.is_users_own
    if earlier is None:
        return has_own_weights
    had_other_data = earlier.fingerprint != fingerprint_of(table.training_samples) and earlier.data_set != "digits"
    return had_other_data and (has_own_weights or start.stored_table is None)
