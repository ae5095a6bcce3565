"""A network with a second copy of its last stage. The trunk runs once, and feeds both.

Each module of the stage is wrapped with its copy. The first doubles the batch, and the later ones give each half to its
own side. Whatever lies between them has no weights, and just sees more images. So no architecture is known here.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rlle.core.heads import Heads, heads_around, heads_from
from rlle.models.ensemble import Classifier
from rlle.models.light_copy import light_copy


class Twin(nn.Module):
    def __init__(self, original: nn.Module, twin: nn.Module, *, doubles_batch: bool) -> None:
        super().__init__()
        self.original = original
        self.copy = twin
        self._doubles_batch = doubles_batch

    def forward(self, inputs: Tensor, *arguments: Any, **options: Any) -> Any:
        if self._doubles_batch:
            own, other = inputs.clone(), inputs  # The original may work in place.
        else:
            own, other = _halves(inputs)
        return _joined(self.original(own.detach(), *arguments, **options), self.copy(other, *arguments, **options))


class Branched(nn.Module):
    """Maps images to [images, 2 * features]: the network's own features, and then the branch's.

    Args:
        network: The backbone, which stays as it is. Its weights are frozen here.
        stage: The names of its last modules, in the order in which they run.
        trained: A backbone to take the copies from. By default they start as the network's own modules.
    """

    def __init__(self, network: nn.Module, stage: Sequence[str], trained: nn.Module | None = None) -> None:
        super().__init__()
        self.stage = tuple(stage)
        self.network = light_copy(network)
        for name in stage:
            twin = copy.deepcopy((trained or network).get_submodule(name)).requires_grad_(True)
            wrapped = Twin(self.network.get_submodule(name), twin, doubles_batch=name == stage[0])
            self.network.set_submodule(name, wrapped)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(_halves(self.network(images).flatten(1)), dim=1)

    def side(self, which: Literal["original", "copy"]) -> nn.Module:
        """Return the plain backbone that ends in the original stage, or in its copy. It shares this one's memory."""
        network = light_copy(self.network)
        for name in self.stage:
            network.set_submodule(name, network.get_submodule(f"{name}.{which}"))
        return network


class BranchHeads(Heads):
    """Heads on the branch's half of the features, beside the network's own last layer on the other half."""

    layer_weight: Tensor  # [classes, features of one half]
    layer_bias: Tensor  # [classes]

    def __init__(self, heads: Heads, layer: tuple[Tensor, Tensor]) -> None:
        nn.Module.__init__(self)
        self.weight = heads.weight
        self.bias = heads.bias
        self.register_buffer("layer_weight", layer[0].clone())
        self.register_buffer("layer_bias", layer[1].clone())

    @classmethod
    def beside(cls, heads: Heads, tensors: Mapping[str, Tensor]) -> "BranchHeads":
        """Rebuild them from a state dict."""
        layer = tensors["layer_weight"].float(), tensors["layer_bias"].float()
        if (layer[0].shape, layer[1].shape) != (heads.weight.shape[1:], heads.bias.shape[1:]):
            raise ValueError("its last layer doesn't match its heads")
        return cls(heads, layer)

    @property
    def features(self) -> int:
        return 2 * self.weight.shape[2]

    def inputs_of(self, features: Tensor) -> Tensor:
        return features[:, self.weight.shape[2] :]

    def network_features(self, features: Tensor) -> Tensor:
        return features[:, : self.weight.shape[2]]

    def network_layer(self) -> tuple[Tensor, Tensor]:
        return self.layer_weight, self.layer_bias

    def network_logits(self, features: Tensor, logits: Tensor) -> Tensor:
        return nn.functional.linear(self.network_features(features), self.layer_weight, self.layer_bias)

    def with_weights(self, weight: Tensor, bias: Tensor) -> Heads:
        return BranchHeads(heads_from(weight, bias), self.network_layer())


def with_branch(classifier: Classifier, stage: Sequence[str], seed: int) -> Classifier:
    """Return the classifier with an untrained branch. The mean of its heads is the layer whose predictions stay."""
    layer = classifier.heads.mean_layer()
    heads = heads_around(*layer, classifier.heads.count, torch.Generator().manual_seed(seed))
    return _rebuilt(classifier, Branched(classifier.backbone, stage), BranchHeads(heads, layer), tuple(stage))


def without_branch(classifier: Classifier, seed: int) -> Classifier:
    """Return the network as it was before it got its branch, with untrained heads around its last layer."""
    assert isinstance(classifier.backbone, Branched)
    heads = heads_around(*classifier.heads.network_layer(), classifier.heads.count, torch.Generator().manual_seed(seed))
    return _rebuilt(classifier, classifier.backbone.side("original").requires_grad_(True), heads, ())


def _rebuilt(like: Classifier, backbone: nn.Module, heads: Heads, stage: tuple[str, ...]) -> Classifier:
    architecture = like.origin.architecture.model_copy(update={"branch": stage})
    origin = like.origin.model_copy(update={"architecture": architecture})
    return Classifier(backbone, heads, classes=like.classes, preprocessing=like.preprocessing, origin=origin).eval()


def _halves(doubled: Tensor) -> tuple[Tensor, Tensor]:
    sides = torch.unflatten(doubled, 0, (2, -1))
    return sides[0], sides[1]


def _joined(own: Any, other: Any) -> Any:
    if isinstance(own, Tensor):
        return torch.cat([own, other])
    if isinstance(own, tuple):  # A block of transformers' gives its tokens first.
        return (_joined(own[0], other[0]), *own[1:])
    raise TypeError(f"a module of the stage returns a {type(own).__name__}")
