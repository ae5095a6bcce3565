"""The model that `finetune` starts from: a backbone or a checkpoint, with heads for the classes at hand."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import nn

from rlle.config import FinetuneSettings, model_path
from rlle.core.heads import Heads, heads_around, heads_from
from rlle.data.labels import canonical
from rlle.errors import InputError, listing
from rlle.models.building import prepare_stock
from rlle.models.checkpoint import Checkpoint, load_checkpoint
from rlle.models.ensemble import Classifier
from rlle.models.members import members_of
from rlle.models.small_networks import NETWORKS
from rlle.runtime.events import log


def starting_point(settings: FinetuneSettings, classes: list[str] | None) -> Checkpoint:
    """Return the model to train for `classes`. None keeps its own classes, and its predictions."""
    generator = torch.Generator().manual_seed(settings.seed)
    earlier = (
        _from_backbone(settings.backbone, settings, classes) if settings.backbone else _from_file(settings, classes)
    )
    classifier = earlier.classifier
    known = set(map(canonical, classifier.classes))
    if classes is None or (known >= set(classes) and not settings.new_heads):
        if classes is not None and (dropped := sorted(known - set(classes))):
            log.warning("The model will no longer know the classes that the data lacks: %s.", listing(dropped))
            keep_classes(classifier, classes)
        if (heads := classifier.heads).count != settings.heads:
            classifier.heads = heads_around(*heads.mean_layer(), settings.heads, generator)
    else:
        if (settings.classes or not settings.backbone) and not settings.new_heads:
            log.info("Starting new heads: the old ones don't know %s.", listing(sorted(set(classes) - known)))
        classifier.heads = Heads(classifier.heads.features, len(classes), settings.heads, generator=generator)
        classifier.classes = classes
    return replace(Checkpoint.uncalibrated(classifier, keeps_layer=classes is None), training=earlier.training)


def untrained_backbone(like: Classifier, seed: int) -> nn.Module:
    """Return the same small network with this seed's random weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return NETWORKS[like.origin.architecture.name](like.preprocessing.size[0]).eval()


def keep_classes(classifier: Classifier, names: Collection[str]) -> None:
    """Drop the outputs for every other class. The rest stay in the model's order."""
    rows = [row for row, name in enumerate(classifier.classes) if canonical(name) in names]
    classifier.heads = heads_from(classifier.heads.weight[:, rows], classifier.heads.bias[:, rows])
    classifier.classes = [classifier.classes[row] for row in rows]


def _from_backbone(name: str, settings: FinetuneSettings, classes: list[str] | None) -> Checkpoint:
    """Return the backbone with its own layer as a single head; or, if it has no such layer, with no classes."""
    stock = prepare_stock(name, settings, from_scratch=settings.mode == "scratch")
    # Outputs without names are numbered, and a folder called "1" need not mean the second of a thousand.
    usable = stock.named or len(stock.classes) == len(classes or ())
    layer = stock.require_layer() if classes is None else stock.layer if usable else None
    weight, bias = layer or (torch.empty(0, stock.features), torch.empty(0))
    return Checkpoint.uncalibrated(
        stock.with_heads(heads_from(weight[None], bias[None]), stock.classes if layer else [])
    )


def _from_file(settings: FinetuneSettings, classes: list[str] | None) -> Checkpoint:
    path = model_path(settings.model)
    earlier = load_checkpoint(path)
    if len(members_of(earlier.classifier)) > 1:
        raise InputError(f"{path} is a deep ensemble, which can't be continued. Start a new one with --backbone.")
    if classes is None and not earlier.keeps_layer and earlier.classifier.heads.count > 1:
        raise InputError(
            f"{settings.data} has no classes, and {path} no longer keeps a pretrained layer to take them from. "
            "Put each class in its own subfolder."
        )
    return earlier
