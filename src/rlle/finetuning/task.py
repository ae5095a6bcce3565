"""What the user brought to `finetune`: images, a network to start from, and so a kind of model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.storage import load_checkpoint
from rlle.core.heads import heads_from
from rlle.core.kinds import Kind
from rlle.data.images.pixels import Decoding
from rlle.data.items import Item
from rlle.data.labels import canonical, class_counts, training_classes
from rlle.errors import InputError, UnreadableImageError
from rlle.finetuning.one_class import with_one_class
from rlle.finetuning.own_network import OwnHead, warn_of_numbered_outputs
from rlle.finetuning.sources import Listed, TrainingSources
from rlle.models.building import linear_layer, load_headless
from rlle.models.members import members_of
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
    """The network's classifier, if the user trained that."""

    @property
    def continued(self) -> Path | None:
        return self.earlier.file.path if self.earlier.file else None

    @property
    def network_knows_classes(self) -> bool:
        return set(map(canonical, self.earlier.classifier.classes)) >= set(self.classes)


def load_task(settings: FinetuneSettings, sources: TrainingSources) -> Task:
    name = sources.training.name
    items = with_one_class(sources.listed(unlabelled=settings.unlabelled), settings, name)
    classes = _classes(settings, items.training, name)
    _check_flags(settings, len(classes))
    if settings.backbone:
        return _with_backbone(settings, items, classes)
    return _with_checkpoint(model_path(settings.model), items, classes, name)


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


def _with_backbone(settings: FinetuneSettings, items: Listed, classes: tuple[str, ...]) -> Task:
    from_scratch = settings.mode == "scratch"
    described = settings.model_dump(include=set(BackboneSettings.model_fields))
    if from_scratch and not settings.image_size:
        described["image_size"] = _side_for(items.training)
    headless = load_headless(BackboneSettings.checked(described), from_scratch=from_scratch)
    kind = Kind.of(len(classes), keeps_layer=not classes)
    # Outputs without names are numbered, and a folder called "1" need not mean the second of a thousand.
    layer = headless.layer if headless.named or len(headless.classes) == len(classes) else None
    own_head = None
    if kind is Kind.KEPT:
        headless, layer = headless.up_to_last_layer()
        warn_of_numbered_outputs(headless)
    elif settings.weights and headless.head:
        own_head = OwnHead(headless.head, headless.classes)
    weight, bias = layer or (torch.empty(0, headless.features), torch.empty(0))
    classifier = headless.with_heads(heads_from(weight[None], bias[None]), headless.classes if layer else [])
    return Task(items, classes, kind, Checkpoint.uncalibrated(classifier), own_head)


def _with_checkpoint(path: Path, items: Listed, classes: tuple[str, ...], source: str) -> Task:
    earlier = load_checkpoint(path)
    classifier = earlier.classifier
    if len(members_of(classifier)) > 1:
        raise InputError(f"{path} is a deep ensemble, which can't be continued. Start a new one with --backbone.")
    kind = Kind.of(len(classes), keeps_layer=not classes)
    if kind is Kind.KEPT and earlier.kind is not Kind.KEPT and classifier.heads.count > 1:
        raise InputError(
            f"{source} has no classes, and {path} no longer keeps a pretrained layer to take them from. Put each "
            f"class in its own subfolder. For a new model of one class, add --backbone {DEFAULT_BACKBONE}."
        )
    own_head = None
    if earlier.kind is Kind.KEPT and classifier.origin.is_users_own:
        own_head = OwnHead(linear_layer(*classifier.heads.mean_layer()), classifier.classes)
    return Task(items, classes, kind, earlier, own_head)


def _side_for(images: Sequence[Item]) -> int:
    for item in images:
        with suppress(UnreadableImageError):
            side = min(item.open(Decoding(bit_depth=16)).size)
            return max(_SMALLEST_SIDE, side) if side <= _LARGEST_KEPT_SIDE else _SMALL_SIDE
    return _SMALL_SIDE
