"""What `finetune` says of its own decisions, and of what the run will ignore."""

from rlle.checkpoints.packing import MOST_FEATURE_BYTES
from rlle.checkpoints.table import ImageTable
from rlle.core.kinds import Kind
from rlle.data.names import canonical
from rlle.finetuning.fit import Fitted
from rlle.finetuning.own_network import OwnHead
from rlle.finetuning.plan import NO_STAGE, Plan, why_no_branch
from rlle.finetuning.rows import features_of
from rlle.finetuning.task import Task
from rlle.runtime.events import log
from rlle.settings import DEFAULT_BACKBONE, DEFAULT_HEADS, DEFAULT_METHOD, FinetuneSettings
from rlle.settings.fields import flag_of


def announce(settings: FinetuneSettings, task: Task, plan: Plan) -> None:
    """Say what was decided for the user."""
    if task.continued:
        hint = "" if settings.model else f" To start afresh, give --backbone, such as {DEFAULT_BACKBONE}."
        log.info("Continuing %s.%s", task.continued, hint)
    if task.past and settings.backbone:
        log.info("Moving the images and lessons of %s to %s.", task.past.path, settings.backbone)
    if task.items.examples and plan.novelty == "fused":
        log.warning("--novelty fused makes little use of the examples of unknowns. Leave it out, to get guided.")
    if not settings.data and task.items.data_set == "digits":
        log.warning(
            "No --data given, so this trains on the built-in digits, scikit-learn's handwritten 0 to 9. "
            "For your own images, add --data FOLDER, with one subfolder per class."
        )
    asked = settings.method or DEFAULT_METHOD
    if plan.method != asked and plan.members > 1:
        log.info("Each member gets one head. For more, give --method.")
    elif plan.method != asked:
        log.info("One head has nothing to disagree with: using --method map.")
    elif plan.method == "map" and settings.heads not in (None, 1, DEFAULT_HEADS):
        log.info("--method map has one head, not %d.", settings.heads)
    epochs = plan.backbone_epochs
    late = [epoch for epoch in settings.lr_drops or () if epoch >= epochs]
    if late:
        log.warning("The rate will not drop after epoch %d: the run has %d. Change --lr-drops.", late[0], epochs)
    machine = "CPU" if plan.compute.device.type == "cpu" else "GPU"
    if plan.kind is Kind.KEPT:
        log.info("The network keeps its predictions. %s", _how_it_is_kept(settings, task, plan))
    elif plan.kind is Kind.ONE_CLASS:
        log.info("There is one class, %s, so the verdicts will be ok and unknown.", task.classes[0])
    elif settings.mode == "auto" and plan.mode == "heads":
        log.info("Using --mode heads on this %s: the backbone stays frozen.", machine)
    elif settings.mode == "auto":
        log.info("Using --mode joint on this %s: the backbone is finetuned too.", machine)


def _how_it_is_kept(settings: FinetuneSettings, task: Task, plan: Plan) -> str:
    if plan.mode == "branch":
        return f"A branch trains beside it: a copy of its last stage, from {plan.stage[0]} on."
    if settings.mode == "heads":
        return "Only the heads train."
    reason = NO_STAGE if settings.mode == "branch" else why_no_branch(settings, task, plan.training_compute)
    return f"Only the heads train, and no branch, since {reason}."


def note_changed_labels(own_head: OwnHead, before: ImageTable, fitted: Fitted, *, by_choice: bool) -> None:
    """Say how far a retrained model is from the user's network. `before` holds that network's features."""
    classifier = fitted.calibrated.checkpoint.classifier
    classes = classifier.classes
    if not set(map(canonical, own_head.classes)) & set(map(canonical, classes)):
        return
    rows = [row for unseen in fitted.unseen if (row := before.get(unseen.digest)) and row.features is not None]
    features = features_of(rows, classifier.heads.features)
    earlier = [own_head.classes[index] for index in own_head.logits(features).argmax(1).tolist()]
    now = [classes[index] for index in fitted.prediction.labels.tolist()]
    changed = sum(canonical(old) != canonical(new) for old, new in zip(earlier, now, strict=True))
    (log.warning if changed else log.info)(
        "This run retrained your network, and changed the labels of %s of the %s calibration images. %s",
        f"{changed:,}",
        f"{len(rows):,}",
        "By default, none changes." if by_choice else "It keeps them only if it knows every class of the data.",
    )


def warn_of_ignored(settings: FinetuneSettings, plan: Plan) -> None:
    for name, option in settings.options().items():
        if name not in settings.changed:
            continue
        if option.modes and plan.mode not in option.modes:
            reason = f"in --mode {plan.mode}"
        elif option.methods and plan.method not in option.methods:
            reason = f"with --method {plan.method}"
        elif name == "holdout" and settings.val:
            reason = "with --val"
        elif name in ("head_epochs", "head_steps") and plan.head_settings.exact_epochs:
            reason = "with --epochs in --mode heads"
        else:
            continue
        log.warning("Ignoring %s, which has no effect %s.", flag_of(name), reason)


def note_left_out_features() -> None:
    log.info(
        "The images' features would add over %d MiB, so the checkpoint leaves them out. `rlle teach` and "
        "`rlle review` will need the training images.",
        MOST_FEATURE_BYTES >> 20,
    )
