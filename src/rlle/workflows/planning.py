"""Everything that `finetune` decides before it looks at an image."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlle.config import (
    DEFAULT_HEADS,
    JOINT_EPOCHS,
    REPULSION_IMAGES,
    FinetuneSettings,
    PathLike,
    check_novelty,
    model_path,
)
from rlle.data.items import Item
from rlle.data.labels import class_counts, training_classes
from rlle.data.repulsion import DEFAULT_REPULSION
from rlle.errors import InputError
from rlle.models.metadata import read_metadata
from rlle.runtime.device import Compute
from rlle.runtime.events import log
from rlle.workflows.recipes import read_recipe

DEFAULT_DATA = "builtin:digits"

_BACKBONE_ONLY = ("backbone", "weights", "classes", "image_size", "mean", "std")


def merge_settings(recipe: PathLike | None, options: Mapping[str, Any]) -> FinetuneSettings:
    """Options beat the recipe, which beats the defaults."""
    values = read_recipe(Path(recipe)) if recipe else {}
    given = {key: value for key, value in options.items() if value is not None}
    # Naming where to start overrules the recipe's whole choice of it.
    for key in _BACKBONE_ONLY if "model" in given else ("model",) if "backbone" in given else ():
        values.pop(key, None)
    settings = FinetuneSettings.checked(values | given)

    if settings.backbone and settings.model:
        raise InputError("Give --backbone to start a model or --model to continue one, not both.")
    if not settings.backbone:
        if needless := [key for key in _BACKBONE_ONLY if getattr(settings, key) is not None]:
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


def resolve_settings(settings: FinetuneSettings, compute: Compute, *, unlabelled: bool) -> FinetuneSettings:
    """Decide what the user left open."""
    model = None if settings.backbone else model_path(settings.model)
    heads = settings.heads
    if model and "heads" not in settings.model_fields_set and (earlier := read_metadata(model).members[0].heads) > 1:
        heads = earlier
    method = "map" if heads == 1 else settings.method
    check_novelty(settings.novelty, 1 if method == "map" else heads)
    if unlabelled and settings.mode == "joint":
        raise InputError("--mode joint needs labels: it would change the model's predictions. Use --mode heads.")
    automatic = "heads" if unlabelled or compute.device.type == "cpu" else "joint"
    mode = automatic if settings.mode == "auto" else settings.mode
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
            "epochs": settings.epochs or (JOINT_EPOCHS if mode == "joint" else None),
            "device": str(compute.device),
            "precision": compute.precision,
        }
    )


def announce(asked: FinetuneSettings, chosen: FinetuneSettings) -> None:
    """Say what was decided for the user."""
    if chosen.model:
        log.info("Continuing %s.", chosen.model)
    if not asked.data:
        log.warning(
            "No --data given, so this trains on the built-in digits, scikit-learn's handwritten 0 to 9. "
            "For your own images, add --data FOLDER, with one subfolder per class."
        )
    if chosen.method != asked.method:
        log.info("One head has nothing to disagree with: using --method map.")
    elif chosen.method == "map" and asked.heads not in (1, DEFAULT_HEADS):
        log.info("--method map has one head, not %d.", asked.heads)
    if asked.repulsion and not chosen.repulsion:
        log.info("--method %s uses no repulsion images.", chosen.method)
    if chosen.unlabelled:
        log.info("Training without labels, in --mode heads: the model's own predictions are the targets, and stay.")
    elif asked.mode == "auto" and chosen.mode == "heads":
        log.info("Using --mode heads on this CPU: the backbone stays frozen.")
    elif asked.mode == "auto":
        log.info("Using --mode joint on this GPU: the backbone is finetuned too.")
