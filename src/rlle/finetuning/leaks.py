"""Keep weights that have trained on an image from calibrating on it."""

from dataclasses import dataclass

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.head_settings import HeadSettings
from rlle.checkpoints.table import ImageTable, Role
from rlle.finetuning.fit import fingerprint_of
from rlle.finetuning.plan import Plan
from rlle.finetuning.start import with_untrained_heads
from rlle.runtime.events import log


@dataclass(frozen=True)
class Ready:
    """What training starts from."""

    model: Checkpoint
    table: ImageTable
    head_settings: HeadSettings
    leaked: int
    """How many of the held-out images its heads are known to have trained on."""


def ready_to_train(plan: Plan, start: Checkpoint, table: ImageTable, *, own_split: bool) -> Ready:
    """Start the heads afresh if they know images that are now held out, and warn where that can't be done.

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
    if leaked and own_split and repeatable:
        log.info("Training the heads afresh: the old ones know %d of the images that are now held out.", leaked)
        settings = plan.head_settings.with_training(plan.head_settings.least_training.after(repeatable))
        model = with_untrained_heads(start, start.classifier.classes, plan.heads, plan.seed)
        return Ready(model, table.with_new_heads(), settings, leaked=0)
    if leaked:
        log.warning(
            "This model has trained on %d of the calibration images, so it will raise more false alarms than "
            "stated. Give images that it never saw with --val.",
            leaked,
        )
    elif own_split and _may_have_trained_on(start, table):
        log.warning(
            "This model may have trained on the images that are now held out for calibration. If so, it will "
            "raise more false alarms than stated. Give images that it never saw with --val."
        )
    return Ready(start, table, plan.head_settings, leaked)


def _may_have_trained_on(start: Checkpoint, table: ImageTable) -> bool:
    earlier = start.training
    has_own_weights = start.classifier.origin.is_users_own
    if earlier is None:
        return has_own_weights
    had_other_data = earlier.fingerprint != fingerprint_of(table.training_samples) and earlier.data_set != "digits"
    return had_other_data and (has_own_weights or start.stored_table is None)
