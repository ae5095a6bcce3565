"""How many parameters a network, an ensemble of it, and heads on it have."""

import torch
import torchvision.models as zoo
from torch import nn

from rlle.config import DEFAULT_HEADS, Count
from rlle.experiments.recipe import Part
from rlle.models.backbones import scratch_family, torchvision_family
from rlle.models.backbones.base import Request
from rlle.models.graft import cut_classifier, example_images

_ENSEMBLE_SIZE = 5


class Counted(Part):
    """One of torchvision's networks, or of `--mode scratch`. Nothing is downloaded or trained."""

    backbone: str
    scratch: bool = False
    classes: Count

    def parameters(self) -> dict[str, float]:
        with torch.random.fork_rng(devices=[]):
            backbone, width = self._built()
        head = (width + 1) * self.classes
        one = sum(parameter.numel() for parameter in backbone.parameters()) + head
        return {"parameters": one, "ensemble_parameters": _ENSEMBLE_SIZE * one, "head_parameters": DEFAULT_HEADS * head}

    def _built(self) -> tuple[nn.Module, int]:
        if self.scratch:
            built = scratch_family.load(Request(self.backbone))
            return built.network, cut_classifier(built.network, example_images(built.preprocessing.size), []).features
        torchvision_family.published_weights(self.backbone)  # Explains a wrong name.
        with torch.device("meta"):
            network = zoo.get_model(self.backbone)
        name, layer = [each for each in network.named_modules() if isinstance(each[1], nn.Linear)][-1]
        network.set_submodule(name, nn.Identity())
        return network, layer.in_features
