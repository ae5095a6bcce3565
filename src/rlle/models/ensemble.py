"""A backbone with heads, as plain PyTorch modules."""

from collections.abc import Sequence
from typing import Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rlle.core.heads import Heads
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import item_of
from rlle.models.origin import Origin
from rlle.runtime.device import memory_format_on
from rlle.settings.fields import PathLike


class Ensemble(nn.Module):
    """Maps images [batch, 3, height, width] to logits [batch, heads, classes], in one backbone pass.

    `train()` leaves BatchNorm statistics frozen: batches that hold repulsion images would distort them.

    Args:
        backbone: Maps images to features, which are flattened.
        heads: The heads on those features.
    """

    def __init__(self, backbone: nn.Module, heads: Heads) -> None:
        super().__init__()
        self.backbone = backbone
        self.heads = heads

    def features(self, images: Tensor) -> Tensor:
        """Return what the heads see, [batch, features].

        Args:
            images: Normalised inputs [batch, 3, height, width].
        """
        features: Tensor = self.backbone(images)
        return features.flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images)
        # The heads differ by less than half precision resolves.
        with torch.autocast(features.device.type, enabled=False):
            logits: Tensor = self.heads(features.to(self.heads.weight.dtype))
        return logits

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.backbone.modules():
            if isinstance(module, _BatchNorm):
                module.training = False
        return self


class Classifier(Ensemble):
    """An ensemble that knows its class names and its preprocessing: what a checkpoint holds.

    Args:
        backbone: Maps images to features.
        heads: The heads on those features.
        classes: The names of the heads' outputs, in order.
        preprocessing: How a picture becomes an input.
        origin: The backbone's architecture and weights, from which a checkpoint rebuilds it.
    """

    keeps_layer = False
    """Set by `rlle.load` where labels come from the network's own last layer, so that `rlle.save` keeps that."""

    def __init__(
        self, backbone: nn.Module, heads: Heads, *, classes: Sequence[str], preprocessing: Preprocessing, origin: Origin
    ) -> None:
        super().__init__(backbone, heads)
        self.classes = list(classes)
        self.preprocessing = preprocessing
        self.origin = origin

    def preprocess(self, image: PathLike | Image.Image) -> Tensor:
        """Turn a file or a picture into the normalised input [3, height, width]. A file is read as by `score`.

        Args:
            image: The path of one image file, or a PIL image.
        """
        pixels = self.preprocessing.crop(item_of(image, "#0").open(self.preprocessing.decoding()))
        return Normalise(self.preprocessing).forward(torch.tensor(pixels)[None])[0]


class Normalise(nn.Module):
    """Maps uint8 pixels [batch, height, width, 3] to floats [batch, 3, height, width], in their device's format."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        self._bgr = preprocessing.bgr
        # For a whole row of pixels, [width, 3]. PyTorch would not vectorise a loop over three channels.
        width = preprocessing.size[1]
        self.register_buffer("scale", (1 / (255 * std)).repeat(width, 1))
        self.register_buffer("shift", (-mean / std).repeat(width, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        # The cast comes first, because TensorRT can do nothing else with uint8.
        images = pixels.float().mul_(self.scale).add_(self.shift).permute(0, 3, 1, 2)
        if memory_format_on(images.device) != torch.channels_last:
            images = images.contiguous()
        return images.flip(1) if self._bgr else images
