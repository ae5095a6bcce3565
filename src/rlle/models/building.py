"""From settings to a backbone that is ready for heads."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from rlle.core.heads import Heads
from rlle.data.class_lists import made_unique, parse_class_list, read_class_list
from rlle.data.images.preprocessing import Preprocessing
from rlle.errors import InputError
from rlle.models.backbones import family, load_backbone
from rlle.models.backbones.base import BackboneRequest, Pretrained
from rlle.models.backbones.weight_files import split_key
from rlle.models.ensemble import Classifier
from rlle.models.graft import check_repeatable, example_images, find_classifier, remove_classifier
from rlle.models.origin import Origin
from rlle.models.own_head import WithHiddenLayers, kinds_of, rebuild_head
from rlle.models.patches import note_unseen_strip
from rlle.runtime.events import log
from rlle.settings import BackboneSettings


@dataclass(frozen=True)
class HeadlessBackbone:
    """A backbone whose classifier has been removed, to make room for heads."""

    backbone: nn.Module
    preprocessing: Preprocessing
    origin: Origin
    features: int
    head: nn.Sequential | None
    """The classifier, where layers that end in a linear one give its logits from the features."""
    classes: list[str]
    """The classifier's; empty if there was none."""
    named: bool
    """False where the classes are only numbered."""
    obstacle: str = ""
    """Why there is no `head`."""

    @property
    def layer(self) -> tuple[Tensor, Tensor] | None:
        """The classifier's weight and bias, if it is one linear layer."""
        return _weight_and_bias(self.head[0]) if self.head and len(self.head) == 1 else None

    def up_to_last_layer(self) -> tuple["HeadlessBackbone", tuple[Tensor, Tensor]]:
        """Return all that comes before the classifier's last layer, and that layer; or explain why there is none."""
        if self.head is None:
            name, own = self.origin.requested, " --weights FILE" if self.origin.is_users_own else ""
            raise InputError(
                f"Heads can't keep the predictions of {name}: {self.obstacle}. Train new ones on labelled images "
                f"with `rlle finetune --backbone {name}{own} --data FOLDER`. If the images are all of one class, add "
                "--novelty local."
            )
        hidden, (weight, bias) = nn.Sequential(*list(self.head)[:-1]), _weight_and_bias(self.head[-1])
        if not hidden:
            return self, (weight, bias)
        if "relu" in (kinds := kinds_of(hidden)):
            log.warning(
                "The weights don't say which activation their head has, so rlle assumes ReLU: %s, linear. Check its "
                "accuracy on labelled images.",
                ", ".join(kinds),
            )
        architecture = self.origin.architecture.model_copy(update={"hidden_layers": kinds})
        origin = self.origin.model_copy(update={"architecture": architecture})
        backbone = WithHiddenLayers(self.backbone, hidden)
        return replace(self, backbone=backbone, origin=origin, features=weight.shape[1]), (weight, bias)

    def with_heads(self, heads: Heads, classes: list[str]) -> Classifier:
        return Classifier(
            self.backbone, heads, classes=classes, preprocessing=self.preprocessing, origin=self.origin
        ).eval()


@torch.random.fork_rng(devices=[])  # Building draws random weights; the caller's generator must not move.
def load_headless(settings: BackboneSettings, *, from_scratch: bool = False) -> HeadlessBackbone:
    """Load a backbone, and remove its classifier."""
    name, weights, size = settings.backbone, settings.weights, settings.image_size
    class_list = read_class_list(Path(settings.classes)) if settings.classes else None
    if from_scratch:
        pretrained = family("scratch").load(BackboneRequest(name, image_size=size))
    else:
        framed = settings.framing is not None
        normalised = settings.mean is not None and settings.std is not None
        pretrained = load_backbone(name, weights=weights, image_size=size, framed=framed, normalised=normalised)
    preprocessing = _preprocessing(pretrained, settings)

    network, example = pretrained.network.eval(), example_images(preprocessing.size)
    check_repeatable(network, example[:1])
    note_unseen_strip(network, example[:1])
    layers = find_classifier(network, example) if pretrained.has_classifier else []
    outputs = len(network.get_parameter(f"{layers[-1]}.weight")) if layers else 0
    classifier = remove_classifier(network, example, layers)
    head = nn.Sequential(linear_layer(*classifier.layer)) if classifier.layer else None
    obstacle = "no linear layer on its features gives its logits" if layers else "it has no classifier"
    if pretrained.head:
        try:
            head = rebuild_head(pretrained.head, classifier.features)
        except InputError as error:
            obstacle, class_list = str(error), None
            log.info("Leaving out the classifier in %s: %s.", weights, obstacle)
        else:
            outputs = len(_weight_and_bias(head[-1])[0])
            if head[-1].bias is None:
                log.warning("The last layer in %s has no bias. If it should have one, the file is incomplete.", weights)
    if head and outputs == 1:
        # sigmoid(z) is the second probability of softmax(0, z).
        head[-1] = linear_layer(*(torch.cat([torch.zeros_like(each), each]) for each in _weight_and_bias(head[-1])))
        outputs = 2
        log.info("The classifier has one output, which is taken for the logit of the second of two classes.")

    if class_list is not None and not outputs:
        raise InputError(f"{weights or name} has no classifier, so there is nothing for --classes to name.")
    listed = None if class_list is None else parse_class_list(class_list, outputs, str(settings.classes))
    published = pretrained.classes if pretrained.classes and len(pretrained.classes) == outputs else None
    removed = (*pretrained.architecture.removed, *classifier.removed)
    file, key = split_key(weights or "")
    origin = Origin(
        requested=name,
        loaded=f"file:{file.name}{key and ':'}{key}" if weights else pretrained.loaded,
        architecture=pretrained.architecture.model_copy(update={"removed": removed}),
    )
    classes = listed or made_unique(published or [str(index) for index in range(outputs)])
    return HeadlessBackbone(
        network, preprocessing, origin, classifier.features, head, classes, bool(listed or published), obstacle
    )


def _preprocessing(pretrained: Pretrained, settings: BackboneSettings) -> Preprocessing:
    overrides = settings.model_dump(include={"mean", "std", "bit_depth"}, exclude_none=True)
    own = pretrained.preprocessing.reframed(settings.framing, settings.resize, settings.interpolation)
    for name in ("mean", "std") if pretrained.grey else ():
        if len(set(values := overrides.get(name, getattr(own, name)))) > 1:
            if name in overrides:
                raise InputError(f"This network takes one channel, so give --{name} as one number.")
            overrides[name] = (average := round(sum(values) / 3, 3),) * 3
            log.warning(
                "This network takes one channel. Assuming --%s %g; give the one of its training.", name, average
            )
    return own.model_copy(update=overrides)


def linear_layer(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return layer


def _weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor]:
    weight = layer.get_parameter("weight").detach()
    return weight, layer.bias.detach() if isinstance(layer.bias, Tensor) else weight.new_zeros(len(weight))
