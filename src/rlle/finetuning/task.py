"""What the user brought to `finetune`: images, a network to start from, and so a kind of model."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.storage import load_checkpoint
from rlle.checkpoints.table import Row
from rlle.core.heads import heads_from
from rlle.core.kinds import Kind
from rlle.data.class_lists import read_class_list
from rlle.data.images.pixels import Decoding
from rlle.data.items import Item
from rlle.data.labels import class_counts, training_classes
from rlle.data.names import canonical
from rlle.errors import InputError, UnreadableImageError, listing
from rlle.finetuning.continuing import Past, take_over
from rlle.finetuning.one_class import with_one_class
from rlle.finetuning.own_classes import knows_classes, with_named_outputs
from rlle.finetuning.own_network import OwnHead, warn_of_numbered_outputs
from rlle.finetuning.sources import Listed, TrainingSources
from rlle.models.branch import without_branch
from rlle.models.building import HeadlessBackbone, linear_layer, load_headless
from rlle.models.ensemble import Classifier
from rlle.models.last_stage import LastStage, find_last_stage
from rlle.models.members import members_of
from rlle.runtime.events import log
from rlle.settings import DEFAULT_BACKBONE, BackboneSettings, FinetuneSettings, model_path

# From scratch, images up to the first size keep it, and larger ones get the second.
_LARGEST_KEPT_SIDE = 64
_SMALL_SIDE = 32
_SMALLEST_SIDE = 8


@dataclass(frozen=True)
class Task:
    items: Listed
    classes: tuple[str, ...]
    """Those of the training images. Empty if they have no labels."""
    kind: Kind
    earlier: Checkpoint
    """The checkpoint to continue, or a new network with its own last layer as a single head, if that is of use."""
    own_head: OwnHead | None = None
    """The network's classifier, if it was trained on these classes, or by the user."""
    is_trained: bool = False
    """The network was trained on these classes before rlle met it."""
    past: Past | None = None
    """The model whose images and lessons the run takes over. With `--backbone`, `earlier` is another network."""
    in_experiment: bool = False

    @property
    def lost(self) -> Mapping[Item, Row]:
        return self.past.lost if self.past else {}

    @property
    def continued(self) -> Path | None:
        return self.earlier.file.path if self.earlier.file else None

    @cached_property
    def last_stage(self) -> LastStage | None:
        """What a branch would copy."""
        classifier = self.earlier.classifier
        return find_last_stage(classifier.backbone, classifier.preprocessing.size)

    @property
    def network_knows_classes(self) -> bool:
        return set(map(canonical, self.earlier.classifier.classes)) >= set(self.classes)


def load_task(settings: FinetuneSettings, sources: TrainingSources, workers: int) -> Task:
    path = model_path(settings.model)
    model = load_checkpoint(path) if settings.model or not settings.backbone else None
    items = sources.listed(_known_classes(settings, model), unlabelled=settings.unlabelled)
    if items.training:
        items = with_one_class(items, settings, model)
    past = None
    if model and model.training and _takes_over(model, items, settings):
        items, past = take_over(items, model, path, settings, workers)
    classes = _classes(settings, items.training, items.name)
    _check_flags(settings, len(classes))
    if model is None or settings.backbone:
        task = _with_backbone(settings, items, classes)
    else:
        task = _with_checkpoint(settings, model, items, classes)
    return replace(task, past=past, items=_with_labels(task.items) if task.kind.learns_labels else task.items)


def _with_labels(items: Listed) -> Listed:
    """A network that kept its predictions may have been taught images without their labels."""
    unlabelled = [item.path for item in items.training if item.label is None]
    if unlabelled:
        log.warning("Leaving out %d images that the model has no label for: %s.", len(unlabelled), listing(unlabelled))
    return replace(items, training=[item for item in items.training if item.label is not None])


def _known_classes(settings: FinetuneSettings, model: Checkpoint | None) -> list[str]:
    """Return the network's classes, which are never slips. A class list is parsed later, so its words must do."""
    if settings.classes:
        return re.findall(r"\w+", read_class_list(Path(settings.classes)))
    return list(model.classifier.classes) if model else []


def _takes_over(model: Checkpoint, items: Listed, settings: FinetuneSettings) -> bool:
    """A bare `rlle finetune` tries the digits, and leaves the user's own model alone."""
    assert model.training is not None
    return bool(settings.data or settings.model) or model.training.data_set == items.data_set


def _classes(settings: FinetuneSettings, images: list[Item], source: str) -> tuple[str, ...]:
    is_own_model = settings.weights or not settings.backbone
    if settings.unlabelled or (is_own_model and not class_counts(images)):
        return ()
    return tuple(training_classes(images, source))


def _check_flags(settings: FinetuneSettings, classes: int) -> None:
    """Refuse what this many classes can't train, before any weights are loaded."""
    training_a_backbone = {
        "--members": settings.members > 1,
        f"--mode {settings.mode}": settings.mode in ("joint", "scratch"),
    }
    learning_labels = {"--new-heads": settings.new_heads, "--method sub-ensemble": settings.method == "sub-ensemble"}
    for flag, is_given in (training_a_backbone | learning_labels).items():
        if is_given and classes == 0:
            raise InputError(f"{flag} needs labels: it would change the model's predictions. Leave it out.")
    for flag, is_given in training_a_backbone.items():
        if is_given and classes == 1:
            raise InputError(f"{flag} needs two or more classes: one gives a backbone nothing to learn. Leave it out.")


def _kind(settings: FinetuneSettings, classes: Sequence[str], *, is_trained: bool) -> Kind:
    """A network that knows the classes keeps its predictions, unless a flag asks for training that changes them."""
    asks_for_retraining = (
        settings.mode in ("heads", "joint", "scratch")
        or settings.new_heads
        or settings.members > 1
        or settings.method == "sub-ensemble"
        or (len(classes) == 1 and settings.novelty == "local")
    )
    kind = Kind.of(len(classes), keeps_layer=not classes or (is_trained and not asks_for_retraining))
    if settings.mode == "branch" and asks_for_retraining and classes:
        raise InputError("--mode branch keeps the network's own layer. Leave out the flags that ask for new heads.")
    if settings.mode == "branch" and kind is not Kind.KEPT:
        raise InputError(
            "--mode branch keeps a network's own predictions, so it needs one that was trained on these classes. "
            "Give yours with --weights and --classes, or as a --model from `rlle attach`; or use --mode joint."
        )
    return kind


def _with_backbone(settings: FinetuneSettings, items: Listed, classes: tuple[str, ...]) -> Task:
    from_scratch = settings.mode == "scratch"
    described = settings.model_dump(include=set(BackboneSettings.model_fields))
    if from_scratch and not settings.image_size:
        described["image_size"] = _side_for(items.training)
    headless = load_headless(BackboneSettings.checked(described), from_scratch=from_scratch)
    head = OwnHead(headless.head, headless.classes) if headless.head else None
    if head and settings.weights:
        head = with_named_outputs(head, _with_layer(headless, None), items.training, classes)
        headless = replace(headless, classes=head.classes, named=headless.named or not head.is_numbered)
    # Outputs without names are numbered, and a folder called "1" need not mean the second of a thousand.
    can_match = head is not None and (headless.named or len(headless.classes) == len(classes))
    is_trained = can_match and knows_classes(headless.classes, classes, is_users_own=bool(settings.weights))
    kind = _kind(settings, classes, is_trained=is_trained)
    layer = headless.layer if can_match else None
    if kind is Kind.KEPT:
        headless, layer = headless.up_to_last_layer()
        warn_of_numbered_outputs(headless)
        head = OwnHead(linear_layer(*layer), headless.classes)
    earlier = Checkpoint.uncalibrated(_with_layer(headless, layer))
    own_head = head if settings.weights or is_trained or kind is Kind.KEPT else None
    return Task(items, classes, kind, earlier, own_head, is_trained or kind is Kind.KEPT)


def _with_layer(headless: HeadlessBackbone, layer: tuple[Tensor, Tensor] | None) -> Classifier:
    weight, bias = layer or (torch.empty(0, headless.features), torch.empty(0))
    return headless.with_heads(heads_from(weight[None], bias[None]), headless.classes if layer else [])


def _with_checkpoint(settings: FinetuneSettings, earlier: Checkpoint, items: Listed, classes: tuple[str, ...]) -> Task:
    path = model_path(settings.model)
    if len(members_of(earlier.classifier)) > 1:
        raise InputError(f"{path} is a deep ensemble, which can't be continued. Start a new one with --backbone.")
    if earlier.classifier.origin.architecture.branch:  # A new one starts from the network, which never changed.
        network = Checkpoint.uncalibrated(without_branch(earlier.classifier, settings.seed), keeps_layer=True)
        earlier = replace(network, history=earlier.history).standing_for(earlier.file)
    classifier = earlier.classifier
    if earlier.kind is not Kind.KEPT:
        if settings.unlabelled and classifier.heads.count > 1:
            raise InputError(f"{path} no longer keeps a pretrained layer, so it needs labels. Leave out --unlabelled.")
        if not classes and classifier.heads.count > 1:
            raise InputError(
                f"{items.name} has no classes, and {path} no longer keeps a pretrained layer to take them from. "
                f"Put each class in its own subfolder. For a new model of one class, add --backbone {DEFAULT_BACKBONE}."
            )
        is_trained = not classes or earlier.novelty == "trained"
        return Task(items, classes, _kind(settings, classes, is_trained=False), earlier, None, is_trained)
    head = OwnHead(linear_layer(*classifier.heads.mean_layer()), classifier.classes)
    head = with_named_outputs(head, classifier, items.training, classes)
    classifier.classes = head.classes
    is_trained = knows_classes(head.classes, classes, is_users_own=True)
    return Task(items, classes, _kind(settings, classes, is_trained=is_trained), earlier, head, is_trained)


def _side_for(images: Sequence[Item]) -> int:
    for item in images:
        with suppress(UnreadableImageError):
            side = min(item.open(Decoding(bit_depth=16)).size)
            return max(_SMALLEST_SIDE, side) if side <= _LARGEST_KEPT_SIDE else _SMALL_SIDE
    return _SMALL_SIDE
