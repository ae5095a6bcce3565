"""Everything that `finetune` decides before it looks at an image."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rlle.config import (
    BACKBONE_EPOCHS,
    DEFAULT_HEADS,
    REPULSION_IMAGES,
    SCRATCH_LR,
    FinetuneSettings,
    Method,
    Mode,
    PathLike,
    check_novelty,
    model_path,
)
from rlle.data.items import Item
from rlle.data.labels import class_counts, training_classes
from rlle.data.pixels import Decoding
from rlle.data.repulsion import DEFAULT_REPULSION
from rlle.errors import InputError, UnreadableImageError
from rlle.models.metadata import read_metadata
from rlle.models.small_networks import NETWORKS
from rlle.runtime.device import Compute
from rlle.runtime.events import log
from rlle.workflows.recipes import find_recipe, read_recipe

DEFAULT_DATA = "builtin:digits"

BACKBONE_ONLY = ("backbone", "weights", "classes", "image_size", "mean", "std")
SCRATCH_ONLY = {"optimizer", "lr_drops", "scratch_decay"}
# From scratch, images up to this size keep it, and larger ones get the second.
_LARGEST_KEPT_SIDE, _SMALL_SIDE = 64, 32


def merge_settings(recipe: PathLike | None, options: Mapping[str, Any]) -> FinetuneSettings:
    """Options beat the recipe, which beats the defaults."""
    values = read_recipe(find_recipe(recipe)) if recipe else {}
    given = {key: value for key, value in options.items() if value is not None}
    # Naming where to start overrules the recipe's whole choice of it.
    for key in BACKBONE_ONLY if "model" in given else ("model",) if "backbone" in given else ():
        values.pop(key, None)
    settings = FinetuneSettings.checked(values | given)

    if settings.backbone and settings.model:
        raise InputError("Give --backbone to start a model or --model to continue one, not both.")
    if settings.mode == "scratch" and (not settings.backbone or settings.weights):
        raise InputError(
            f"--mode scratch starts from random weights: name a --backbone ({', '.join(NETWORKS)}), and give no "
            "--model or --weights."
        )
    if settings.mode != "scratch" and (needless := sorted(SCRATCH_ONLY & settings.model_fields_set)):
        raise InputError(f"--{needless[0].replace('_', '-')} goes with --mode scratch. Add that, or leave it out.")
    if not settings.backbone:
        if needless := [key for key in BACKBONE_ONLY if getattr(settings, key) is not None]:
            raise InputError(f"--{needless[0].replace('_', '-')} goes with --backbone. Name the architecture too.")
        if not settings.model and not model_path(None).exists():
            raise InputError(
                f"There is no {model_path(None)} to continue. Name a network to start from, such as "
                "--backbone resnet18, or a checkpoint with --model."
            )
    return settings


def decide_on_labels(settings: FinetuneSettings, images: list[Item], source: str) -> list[str] | None:
    """Return the classes to train on; None to keep a model's own, and train without labels."""
    # Published weights and a folder without classes is more often a slip than a wish for ImageNet's labels.
    own_model = settings.weights or not settings.backbone
    if settings.unlabelled or (own_model and not class_counts(images)):
        return None
    return training_classes(images, source)


def resolve_settings(
    settings: FinetuneSettings, compute: Compute, images: list[Item], *, unlabelled: bool
) -> FinetuneSettings:
    """Decide what the user left open."""
    model = None if settings.backbone else model_path(settings.model)
    heads = settings.heads
    if model and "heads" not in settings.model_fields_set and (earlier := read_metadata(model).members[0].heads) > 1:
        heads = earlier
    plain_members = settings.members > 1 and not {"method", "heads", "repulsion"} & settings.model_fields_set
    method = "map" if heads == 1 or plain_members else settings.method
    check_novelty(settings.novelty, settings.members * (1 if method == "map" else heads))
    mode = _resolve_mode(settings, method, compute, unlabelled=unlabelled)
    return settings.model_copy(
        update={
            "model": model and str(model),
            "data": settings.data or DEFAULT_DATA,
            "unlabelled": unlabelled,
            "method": method,
            "heads": 1 if method == "map" else heads,
            "repulsion": (settings.repulsion or DEFAULT_REPULSION) if method == "fs-rlle" else (),
            "repulsion_images": settings.repulsion_images or REPULSION_IMAGES[mode],
            "mode": mode,
            "novelty": settings.novelty or "fused",
            "epochs": settings.epochs or BACKBONE_EPOCHS.get(mode),
            **(_scratch_defaults(settings, images) if mode == "scratch" else {}),
            "device": str(compute.device),
            "precision": compute.precision,
        }
    )


def _resolve_mode(settings: FinetuneSettings, method: Method, compute: Compute, *, unlabelled: bool) -> Mode:
    frozen = unlabelled or method == "sub-ensemble" or compute.device.type == "cpu"
    mode: Mode = settings.mode if settings.mode != "auto" else "heads" if frozen and settings.members == 1 else "joint"
    need_labels = {
        "--members": settings.members > 1,
        f"--mode {mode}": mode != "heads",
        "--new-heads": settings.new_heads,
        "--method sub-ensemble": method == "sub-ensemble",
    }
    if unlabelled and (flags := [flag for flag, given in need_labels.items() if given]):
        raise InputError(f"{flags[0]} needs labels: it would change the model's predictions. Leave it out.")
    if mode == "heads" and settings.members > 1:
        raise InputError("--members needs --mode joint or scratch: frozen members would all have the same backbone.")
    if mode == "joint" and method == "sub-ensemble":
        raise InputError("--method sub-ensemble needs a frozen backbone. Use --mode heads or scratch.")
    return mode


def _scratch_defaults(settings: FinetuneSettings, images: list[Item]) -> dict[str, Any]:
    rate = settings.backbone_lr if "backbone_lr" in settings.model_fields_set else SCRATCH_LR[settings.optimizer]
    return {"image_size": settings.image_size or _side_for(images), "backbone_lr": rate}


def _side_for(images: list[Item]) -> int:
    for item in images:
        with suppress(UnreadableImageError):
            side = min(item.open(Decoding(bit_depth=16)).size)
            return max(8, side) if side <= _LARGEST_KEPT_SIDE else _SMALL_SIDE
    return _SMALL_SIDE


def announce(asked: FinetuneSettings, chosen: FinetuneSettings) -> None:
    """Say what was decided for the user."""
    if chosen.model:
        log.info("Continuing %s.", chosen.model)
    if not asked.data:
        log.warning(
            "No --data given, so this trains on the built-in digits, scikit-learn's handwritten 0 to 9. "
            "For your own images, add --data FOLDER, with one subfolder per class."
        )
    if chosen.method != asked.method and chosen.members > 1:
        log.info("Each member gets one head. For more, give --method.")
    elif chosen.method != asked.method:
        log.info("One head has nothing to disagree with: using --method map.")
    elif chosen.method == "map" and asked.heads not in (1, DEFAULT_HEADS):
        log.info("--method map has one head, not %d.", asked.heads)
    if asked.repulsion and not chosen.repulsion:
        log.info("--method %s uses no repulsion images.", chosen.method)
    if late := [epoch for epoch in chosen.lr_drops or () if chosen.epochs and epoch >= chosen.epochs]:
        log.warning("The rate will not drop after epoch %d: the run has %d. Change --lr-drops.", late[0], chosen.epochs)
    machine = "CPU" if chosen.device == "cpu" else "GPU"
    if chosen.unlabelled:
        log.info("Training without labels, in --mode heads: the model's own predictions are the targets, and stay.")
    elif asked.mode == "auto" and chosen.mode == "heads":
        log.info("Using --mode heads on this %s: the backbone stays frozen.", machine)
    elif asked.mode == "auto":
        log.info("Using --mode joint on this %s: the backbone is finetuned too.", machine)
