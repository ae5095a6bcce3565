"""From what the user asked for and brought, to a plan in which the run's choices have been made."""

from pathlib import Path

from pydantic import InstanceOf, JsonValue

from rlle.checkpoints.head_settings import HeadSettings, head_settings_for
from rlle.core.kinds import Kind
from rlle.core.prediction import check_novelty
from rlle.data.groups import groups_where_named
from rlle.data.repulsion import DEFAULT_REPULSION
from rlle.errors import InputError
from rlle.finetuning.grouping import given_groups
from rlle.finetuning.task import Task
from rlle.runtime.device import Compute
from rlle.settings import (
    BACKBONE_EPOCHS,
    BACKBONE_LR,
    DEFAULT_BACKBONE,
    DEFAULT_HEADS,
    DEFAULT_METHOD,
    REPULSION_IMAGES,
    STEP_BATCH_SIZE,
    USUAL_HOLDOUT,
    Augmentation,
    FinetuneSettings,
    Method,
    Mode,
    Novelty,
    TrainingSettings,
    model_path,
)

DEFAULT_DATA = "builtin:digits"

NO_STAGE = "this network has no last stage that can be copied"

_LEAST_BRANCH_IMAGES = 500
_BRANCH_IMAGES_PER_CLASS = 50
_MOST_BRANCH_FLOPS_ON_A_CPU = 1e14  # About a quarter of an hour on two cores.
_IMAGES_PER_TRAINING_IMAGE = 1.5  # With the repulsion images.
_BRANCH_IMAGES_SEEN = 64_000
_MOST_BRANCH_EPOCHS = 10
_BRANCH_LR_TIMES_FAN_IN = 0.5
_HIGHEST_BRANCH_LR = 1e-3
_LARGEST_SHIFTED_SIDE = 64
_LARGEST_HOLDOUT = 1 / 3
# Beyond these, the folds' heads would cost as much as the backbone, and a holdout is large enough anyway.
_MOST_CROSS_FITTED_IMAGES = 50_000
_MANY_WEIGHTS, _FEW_IMAGES = 1_000_000, 1000
_FEWEST_REPULSION_IMAGES = 32
_IMAGES_PER_REPULSION_IMAGE = 24
_USUAL_LR_DROPS = (0.5, 0.8)  # Epochs 25 and 40 of the paper's 50.


class Plan(TrainingSettings):
    """A run of `finetune`. What depends on the number of readable images is here as a range or a rule."""

    output: Path
    compute: InstanceOf[Compute]
    """For the features, and so for the calibration."""
    training_compute: InstanceOf[Compute]
    """For the steps of a backbone or a branch."""
    kind: Kind
    mode: Mode
    may_fall_back: bool
    """rlle chose the mode, so it may keep the frozen backbone if training does harm."""
    stage: tuple[str, ...]
    """The modules that a branch copies."""
    augment: Augmentation
    keeps_heads: bool
    """The heads start from the network's own, which know the classes."""
    head_settings: HeadSettings
    holdout: tuple[float, float]
    """The share to hold out, and the most that it may be raised to where there is little data."""
    out_of_fold: bool
    """The training images calibrate out of fold, in place of a holdout."""
    groups: str
    """The column or the pattern; empty to find near-copies by their features."""
    named_groups: dict[str, bytes]
    """The groups that it gives, by the images' paths."""
    guards_data: bool
    """Strays are set aside, and long pictures are squashed. An experiment keeps to its paper's protocol instead."""
    novelty: Novelty
    repulsion_images: int
    backbone_epochs: int
    backbone_batch_size: int
    backbone_lr: float
    lr_drops: tuple[float, ...]
    """When the learning rate drops from scratch, as shares of the run."""
    recorded_settings: dict[str, JsonValue]
    """The user's settings with these choices filled in, as checkpoints and snapshots store them."""

    @property
    def method(self) -> Method:
        return self.head_settings.method

    @property
    def heads(self) -> int:
        return self.head_settings.heads

    @property
    def seed(self) -> int:
        return self.head_settings.seed

    @property
    def needs_bank(self) -> bool:
        return self.novelty == "local"


def make_plan(settings: FinetuneSettings, task: Task, compute: Compute) -> Plan:
    """Decide what the user left open."""
    method = _method(settings, task)
    heads = 1 if method == "map" else _heads(settings, task)
    novelty = _novelty(settings, task, heads)
    mode = choose_mode(settings, task, compute)
    keeps_heads = task.network_knows_classes and not settings.new_heads
    head_settings = head_settings_for(settings, method=method, heads=heads, mode=mode)
    epochs = _epochs(settings, task, mode)
    backbone_epochs = epochs if epochs and mode != "heads" else 0
    backbone_lr = settings.backbone_lr or _backbone_lr(settings, task, mode)
    augment = choose_augmentation(settings, task, mode)
    scoring = compute.in_float32() if task.kind is Kind.KEPT else compute
    repulsion_images = settings.repulsion_images or _repulsion_images(settings, mode, len(task.items.training))
    past = task.past.model.training if task.past else None
    groups = settings.groups or (past.groups if past else "")
    data = settings.data or (tuple(past.sources) if past and settings.model else (DEFAULT_DATA,))
    decided = {
        "model": str(task.continued) if task.continued else settings.model,
        "data": data[0] if len(data) == 1 else data,
        "val": task.items.calibration_name or None,
        "groups": groups or None,
        "novelty": novelty,
        "unlabelled": not task.classes,
        "method": method,
        "mode": mode,
        "heads": heads,
        "head_steps": head_settings.steps,
        "holdout": head_settings.holdout,
        "repulsion": (settings.repulsion or DEFAULT_REPULSION) if method == "fs-rlle" else (),
        "repulsion_images": repulsion_images,
        "epochs": epochs,
        "backbone_lr": backbone_lr,
        "image_size": task.earlier.classifier.preprocessing.size[0] if mode == "scratch" else settings.image_size,
        "device": str(compute.device),
        "precision": scoring.precision,
        "augment": augment,
        "exposure_weight": head_settings.exposure_weight,
    }
    recorded = settings.model_dump() | decided
    return Plan(
        **settings.model_dump(include=set(TrainingSettings.model_fields)),
        output=model_path(settings.output),
        compute=scoring,
        training_compute=compute,
        kind=task.kind,
        mode=mode,
        may_fall_back=settings.mode == "auto",
        stage=task.last_stage.names if mode == "branch" and task.last_stage else (),
        augment=augment,
        keeps_heads=keeps_heads,
        head_settings=head_settings,
        holdout=holdout_range(head_settings.holdout),
        out_of_fold=mode == "heads" and _can_cross_fit(settings, task, head_settings, keeps_heads=keeps_heads),
        groups=groups,
        named_groups=_named_groups(settings, task, groups),
        guards_data=not task.in_experiment,
        novelty=novelty,
        repulsion_images=repulsion_images,
        backbone_epochs=backbone_epochs,
        backbone_batch_size=0 if mode == "heads" else settings.batch_size or STEP_BATCH_SIZE[mode],
        backbone_lr=backbone_lr,
        lr_drops=_lr_drops(settings, backbone_epochs),
        recorded_settings={name: list(each) if isinstance(each, tuple) else each for name, each in recorded.items()},
    )


def choose_mode(settings: FinetuneSettings, task: Task, compute: Compute) -> Mode:
    if settings.mode == "branch":
        return "branch" if task.last_stage else "heads"
    if settings.mode != "auto":
        return settings.mode
    if task.kind is Kind.KEPT:
        return "heads" if why_no_branch(settings, task, compute) else "branch"
    if settings.members > 1:
        return "joint"
    may_train = task.kind is Kind.CLASSIFIER and settings.method != "sub-ensemble"
    return "joint" if may_train and compute.device.type != "cpu" else "heads"


def why_no_branch(settings: FinetuneSettings, task: Task, compute: Compute) -> str | None:
    """Say why `--mode auto` trains only the heads of a network that keeps its predictions. None means a branch."""
    images = len(task.items.training)
    needed = max(_LEAST_BRANCH_IMAGES, _BRANCH_IMAGES_PER_CLASS * len(task.earlier.classifier.classes))
    if _method(settings, task) != "fs-rlle":
        return "it learns from repulsion images, which only --method fs-rlle has"
    if images < needed:
        return f"it needs {needed:,} images to learn from"
    if compute.precision == "int8":
        return "it can't train in int8"
    if task.last_stage is None:
        return NO_STAGE
    passes = _IMAGES_PER_TRAINING_IMAGE * images * (_epochs(settings, task, "branch") or 0)
    if compute.device.type == "cpu" and passes * task.last_stage.network_flops > _MOST_BRANCH_FLOPS_ON_A_CPU:
        return "it would take long on a CPU"
    return None


def choose_augmentation(settings: FinetuneSettings, task: Task, mode: Mode) -> Augmentation:
    """Resampling blurs a small image beyond what a trained network has met, so those are moved by whole pixels."""
    is_small = max(task.earlier.classifier.preprocessing.size) <= _LARGEST_SHIFTED_SIDE
    return settings.augment or ("shift" if is_small and mode != "scratch" else "crop")


def holdout_range(share: float) -> tuple[float, float]:
    """The usual share grows where there is little data. Any other is the user's choice, and stays."""
    return share, _LARGEST_HOLDOUT if share == USUAL_HOLDOUT else share


def _named_groups(settings: FinetuneSettings, task: Task, rule: str) -> dict[str, bytes]:
    """A rule that the model brings need not fit the new images, and its own keep their groups anyway."""
    items = [*task.items.training, *task.items.calibration]
    if settings.groups:
        return given_groups(items, settings.groups, task.items.name)
    named = zip(items, groups_where_named(items, rule), strict=True)
    return {item.path: group for item, group in named if group}


def _epochs(settings: FinetuneSettings, task: Task, mode: Mode) -> int | None:
    if settings.epochs or mode != "branch":
        return settings.epochs or BACKBONE_EPOCHS.get(mode)
    return max(1, min(_MOST_BRANCH_EPOCHS, round(_BRANCH_IMAGES_SEEN / len(task.items.training))))


def _backbone_lr(settings: FinetuneSettings, task: Task, mode: Mode) -> float:
    if mode == "branch" and task.last_stage:
        # Adam moves a unit's output in proportion to its number of inputs.
        return float(f"{min(_HIGHEST_BRANCH_LR, _BRANCH_LR_TIMES_FAN_IN / task.last_stage.fan_in):.1g}")
    return BACKBONE_LR[settings.optimizer if mode == "scratch" else "joint"]


def _method(settings: FinetuneSettings, task: Task) -> Method:
    """A deep ensemble's members get one head each, unless a setting of the heads asks for more."""
    has_plain_members = settings.members > 1 and not (settings.method or settings.heads or settings.repulsion)
    return "map" if has_plain_members or _heads(settings, task) == 1 else settings.method or DEFAULT_METHOD


def _heads(settings: FinetuneSettings, task: Task) -> int:
    """A checkpoint that is continued keeps its number of heads, unless it has only one."""
    earlier = task.earlier.classifier.heads.count
    return settings.heads or (earlier if earlier > 1 else DEFAULT_HEADS)


def _novelty(settings: FinetuneSettings, task: Task, heads: int) -> Novelty:
    """A `local` checkpoint that is continued stays so."""
    novelty: Novelty
    if settings.novelty:
        novelty = settings.novelty
    elif task.kind is Kind.ONE_CLASS or task.earlier.sees_patches or (task.past and task.past.model.sees_patches):
        novelty = "local"
    elif task.is_trained:
        novelty = "trained"
    else:
        novelty = "guided" if task.items.examples else "fused"
    check_novelty(novelty, settings.members * heads, task.kind)
    if novelty == "guided" and not task.items.examples:
        raise InputError("--novelty guided needs examples of unknowns. Give some with --unknown.")
    return novelty


def _can_cross_fit(settings: FinetuneSettings, task: Task, heads: HeadSettings, *, keeps_heads: bool) -> bool:
    if settings.holdout or heads.method == "sub-ensemble":
        return False
    earlier = task.earlier
    # A backbone that trained at all, or heads that trained on unlisted images, need the earlier run's split.
    if earlier.training and (earlier.training.backbone_saw_images or (keeps_heads and earlier.stored_table is None)):
        return False
    classes = len(task.classes or earlier.classifier.classes)
    weights = heads.heads * classes * earlier.classifier.heads.features
    images = len(task.items.training)
    return images <= (_MOST_CROSS_FITTED_IMAGES if weights <= _MANY_WEIGHTS else _FEW_IMAGES)


def _repulsion_images(settings: FinetuneSettings, mode: Mode, images: int) -> int:
    """The default backbone's pass is nearly all of a run in heads mode, and few repulsion images serve it as well."""
    sources = {name.removeprefix("builtin:") for name in settings.repulsion or DEFAULT_REPULSION}
    has_default_sources = sources == {name.removeprefix("builtin:") for name in DEFAULT_REPULSION}
    if mode == "heads" and settings.backbone == DEFAULT_BACKBONE and has_default_sources:
        return min(REPULSION_IMAGES[mode], max(_FEWEST_REPULSION_IMAGES, images // _IMAGES_PER_REPULSION_IMAGE))
    return REPULSION_IMAGES[mode]


def _lr_drops(settings: FinetuneSettings, epochs: int) -> tuple[float, ...]:
    if settings.lr_drops is None:
        return _USUAL_LR_DROPS
    return tuple(epoch / epochs for epoch in settings.lr_drops)
