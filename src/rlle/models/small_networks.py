"""Backbones for small images, which `--mode scratch` trains from random weights."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn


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


def resnet(side: int, *, depths: Sequence[int], width: int, bottleneck: bool, sensitive: bool) -> nn.Module:
    """A 3 x 3 stem without pooling, for any `side`. `sensitive` is DDU's leaky ReLU and pooled shortcuts."""
    layers, channels = [*_convolution(3, width, 3), _activation(sensitive)], width
    for stage, depth in enumerate(depths):
        for position in range(depth):
            stride = 2 if stage and not position else 1
            layers.append(block := _Block(channels, width << stage, stride, bottleneck=bottleneck, sensitive=sensitive))
            channels = block.outputs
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
    "mlp": _mlp,
}
