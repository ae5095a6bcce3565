"""Everything that `finetune` decides before it looks at an image."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rlle.config import DEFAULT_HEADS, JOINT_EPOCHS, REPULSION_IMAGES, FinetuneSettings, PathLike, model_path
from rlle.core.heads import Heads, heads_around, heads_from
from rlle.data.labels import canonical
from rlle.data.repulsion import DEFAULT_REPULSION
from rlle.errors import InputError, listing
from rlle.models.building import prepare_stock
from rlle.models.checkpoint import Checkpoint, load_checkpoint
from rlle.models.metadata import read_metadata
from rlle.runtime.device import Compute
from rlle.runtime.events import log
from rlle.workflows.recipes import read_recipe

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


def resolve_settings(settings: FinetuneSettings, compute: Compute) -> FinetuneSettings:
    """Decide what the user left open, and say so."""
    chosen: dict[str, Any] = {"output": str(model_path(settings.output))}
    heads = settings.heads
    if not settings.backbone:
        path = model_path(settings.model)
        earlier = read_metadata(path).members[0].heads
        heads = heads if "heads" in settings.model_fields_set or earlier == 1 else earlier
        chosen["model"] = str(path)
        log.info("Continuing %s.", path)
    if not settings.data:
        chosen["data"] = "builtin:digits"
        log.warning(
            "No --data given, so this trains on the built-in digits, scikit-learn's handwritten 0 to 9. "
            "For your own images, add --data FOLDER, with one subfolder per class."
        )

    method = "map" if heads == 1 else settings.method
    if method != settings.method:
        log.info("One head has nothing to disagree with: using --method map.")
    elif method == "map" and heads != DEFAULT_HEADS:
        log.info("--method map has one head, not %d.", heads)
    if method != "fs-rlle" and settings.repulsion:
        log.info("--method %s uses no repulsion images.", method)
    chosen |= {
        "method": method,
        "heads": 1 if method == "map" else heads,
        "repulsion": (settings.repulsion or DEFAULT_REPULSION) if method == "fs-rlle" else (),
    }

    mode = settings.mode
    if mode == "auto":
        mode = "heads" if compute.device.type == "cpu" else "joint"
        meaning = "the backbone stays frozen" if mode == "heads" else "the backbone is finetuned too"
        log.info("Using --mode %s on this %s: %s.", mode, "CPU" if mode == "heads" else "GPU", meaning)
    chosen |= {
        "mode": mode,
        "epochs": settings.epochs or (JOINT_EPOCHS if mode == "joint" else None),
        "repulsion_images": settings.repulsion_images or REPULSION_IMAGES[mode],
        "device": str(compute.device),
        "precision": compute.precision,
    }
    return settings.model_copy(update=chosen)


def starting_point(settings: FinetuneSettings, classes: list[str]) -> Checkpoint:
    """Return the model to train for `classes`. It keeps what its old heads or layer knew of them."""
    generator = torch.Generator().manual_seed(settings.seed)
    earlier = None
    if settings.backbone:
        stock = prepare_stock(settings.backbone, settings)
        old = heads_from(stock.layer[0][None], stock.layer[1][None]) if stock.layer else None
        classifier = stock.with_heads(old or Heads(stock.features, 1, 1, generator=generator), stock.classes)
        known = stock.classes if old else []
    else:
        earlier = load_checkpoint(model_path(settings.model))
        classifier, known = earlier.classifier, earlier.classifier.classes

    position = {canonical(name): index for index, name in enumerate(known)}
    if position.keys() >= set(classes):
        classes = sorted(classes, key=position.__getitem__)
        rows = [position[name] for name in classes]
        weight, bias = classifier.heads.weight[:, rows], classifier.heads.bias[:, rows]
        same_count = len(weight) == settings.heads
        heads = (
            heads_from(weight, bias)
            if same_count
            else heads_around(weight.mean(0), bias.mean(0), settings.heads, generator)
        )
        if dropped := sorted(position.keys() - set(classes)):
            log.warning("The model will no longer know the classes that the data lacks: %s.", listing(dropped))
    else:
        heads = Heads(classifier.heads.features, len(classes), settings.heads, generator=generator)
        if earlier or settings.classes:
            log.info("Starting new heads: the old ones don't know %s.", listing(sorted(classes - position.keys())))
    classifier.heads, classifier.classes = heads, classes
    fresh = Checkpoint.uncalibrated(classifier)
    return Checkpoint(classifier, fresh.novelty, training=earlier.training if earlier else None)
