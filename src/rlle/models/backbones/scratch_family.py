"""rlle's own networks for small images, which `--mode scratch` trains from random weights."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from rlle.data.images.preprocessing import Preprocessing
from rlle.errors import InputError, did_you_mean
from rlle.models.backbones.base import BackboneRequest, Pretrained, Tensors
from rlle.models.backbones.weights import restored
from rlle.models.origin import Architecture

LARGEST_SIDE = 128


class _PooledShortcut(nn.Module):
    """DDU's shortcut without parameters: average pooling, and zeros for the new channels."""

    def __init__(self, added: int, stride: int) -> None:
        super().__init__()
        self.added, self.stride = added, stride

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[2] % self.stride or maps.shape[3] % self.stride:
            maps = maps[:, :, :: self.stride, :: self.stride]
        elif self.stride > 1:
            maps = nn.functional.avg_pool2d(maps, self.stride)
        return nn.functional.pad(maps, (0, 0, 0, 0, 0, self.added))


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def _activation(sensitive: bool) -> nn.Module:
    return nn.LeakyReLU(0.01) if sensitive else nn.ReLU()


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, *, bottleneck: bool, sensitive: bool) -> None:
        super().__init__()
        self.outputs, self.activation = 4 * width if bottleneck else width, _activation(sensitive)
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        layers = [layer for shape in shapes for layer in (*_convolution(*shape), _activation(sensitive))]
        self.branch = nn.Sequential(*layers[:-1])
        self.shortcut: nn.Module = nn.Identity()
        if sensitive and (stride > 1 or inputs != self.outputs):
            self.shortcut = _PooledShortcut(self.outputs - inputs, stride)
        elif stride > 1 or inputs != self.outputs:
            self.shortcut = nn.Sequential(*_convolution(inputs, self.outputs, 1, stride))

    def forward(self, maps: Tensor) -> Tensor:
        outputs: Tensor = self.activation(self.branch(maps) + self.shortcut(maps))
        return outputs


def resnet(
    side: int, *, depths: Sequence[int], width: int, bottleneck: bool, sensitive: bool, features: int | None = None
) -> nn.Module:
    """A 3 x 3 stem without pooling, for any `side`.

    `sensitive` is DDU's leaky ReLU and pooled shortcuts. With `features`, a last 1 x 1 convolution widens to as many.
    """
    layers, channels = [*_convolution(3, width, 3), _activation(sensitive)], width
    for stage, depth in enumerate(depths):
        for position in range(depth):
            stride = 2 if stage and not position else 1
            layers.append(block := _Block(channels, width << stage, stride, bottleneck=bottleneck, sensitive=sensitive))
            channels = block.outputs
    if features:
        layers += [*_convolution(channels, features, 1), _activation(sensitive)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def perceptron(widths: Sequence[int]) -> nn.Sequential:
    """Linear layers with ReLU, from `widths[0]` inputs to `widths[-1]` features."""
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class _Grey(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        red, green, blue = torch.unbind(images, 1)  # `mean` is slow across channels that come last.
        return ((red + green + blue) / 3).flatten(1)


def _mlp(side: int) -> nn.Module:
    return nn.Sequential(_Grey(), *perceptron([side * side, 512, 256]))


# Checkpoints name these, so a change here needs a new name.
NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    "resnet18": partial(resnet, depths=(2, 2, 2, 2), width=64, bottleneck=False, sensitive=False),
    "resnet50": partial(resnet, depths=(3, 4, 6, 3), width=64, bottleneck=True, sensitive=True),
    "resnet10-slim": partial(resnet, depths=(1, 1, 1, 1), width=16, bottleneck=False, sensitive=False),
    "resnet10-512": partial(resnet, depths=(1, 1, 1, 1), width=16, bottleneck=False, sensitive=False, features=512),
    "resnet20": partial(resnet, depths=(3, 3, 3), width=16, bottleneck=False, sensitive=False),
    "resnet56": partial(resnet, depths=(9, 9, 9), width=16, bottleneck=False, sensitive=False),
    "mlp": _mlp,
}


def load(request: BackboneRequest) -> Pretrained:
    name, side = request.name, request.image_size or 32
    if name not in NETWORKS:
        hint = did_you_mean(name.rpartition(":")[2], NETWORKS, 1)
        raise InputError(f"--mode scratch trains {', '.join(NETWORKS)}, and not '{name}'.{hint}")
    if side > LARGEST_SIDE:
        raise InputError(f"--mode scratch is for small images: use an --image-size of at most {LARGEST_SIDE}.")
    mean, std = (0.0, 1.0) if name == "mlp" else (0.5, 0.25)
    preprocessing = Preprocessing(
        size=(side, side), resize=side, interpolation="bicubic", mean=(mean,) * 3, std=(std,) * 3
    )
    architecture = Architecture(library="scratch", name=name, arguments={"side": side})
    return Pretrained(NETWORKS[name](side), architecture, preprocessing, f"scratch:{name}", has_classifier=False)


def restore(architecture: Architecture, tensors: Tensors) -> nn.Module:
    side = architecture.arguments.get("side")
    if architecture.name not in NETWORKS or not (isinstance(side, int) and 0 < side <= LARGEST_SIDE):
        raise InputError(f"This rlle can't build '{architecture.name}' as described. Upgrade it.")
    return restored(partial(NETWORKS[architecture.name], side), architecture, tensors)
