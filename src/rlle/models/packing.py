"""Weights kept in the layout that oneDNN's kernels want. PyTorch would rearrange them for every batch."""

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlle.core.heads import Heads
from rlle.models.pooling import max_pool
from rlle.models.winograd import Kernel, Winograd

_LARGE_HEADS = 1 << 20


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    on_x86 = device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
    return on_x86 and dtype in (torch.float32, torch.bfloat16) and torch.backends.mkldnn.is_available()


def packed_heads(heads: Heads) -> nn.Module | None:
    """Return the same function, faster; None where there is nothing to gain."""
    if (
        type(heads) is not Heads
        or heads.weight.numel() < _LARGE_HEADS
        or not can_pack(heads.weight.device, heads.weight.dtype)
    ):
        return None
    layer = nn.Linear(heads.features, heads.count * heads.classes, device="meta")
    layer.load_state_dict({"weight": heads.weight.flatten(0, 1), "bias": heads.bias.flatten()}, assign=True)
    return Packed(nn.Sequential(layer, nn.Unflatten(1, (heads.count, heads.classes))))


class Packed(nn.Module):
    """Runs `network` with packed weights, wherever oneDNN takes them. For inference only."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        # By identity, so that a weight that the network computes as it runs is left alone.
        self._kernels: dict[int, dict[object, Kernel | None]] = {id(weight): {} for weight in network.parameters()}

    def forward(self, inputs: Tensor) -> Tensor:
        with _Redirection(self._kernels):
            outputs: Tensor = self.network(inputs)
        return outputs


class _Redirection(TorchFunctionMode):
    def __init__(self, kernels: dict[int, dict[object, Kernel | None]]) -> None:
        self._kernels = kernels

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is nn.functional.max_pool2d:
            return max_pool(*arguments, **(options or {}))
        pack = (
            _pack_convolution
            if function is torch.conv2d
            else _pack_linear
            if function is nn.functional.linear
            else None
        )
        if (
            pack is None
            or options
            or not arguments[0].numel()
            or (known := self._kernels.get(id(arguments[1]))) is None
        ):
            return function(*arguments, **(options or {}))
        inputs, weight, *rest = arguments
        use = (*map(id, rest[:1]), *map(str, rest[1:]))  # One weight may serve with several strides.
        if use not in known:
            known[use] = self._tried(pack, inputs.to(weight.dtype), weight, rest)
        kernel = known[use]
        return function(*arguments) if kernel is None else kernel(inputs.to(weight.dtype))

    def _tried(self, pack: Callable[..., Kernel], inputs: Tensor, weight: Tensor, rest: list[Any]) -> Kernel | None:
        if rest and rest[0] is not None and id(rest[0]) not in self._kernels:
            return None
        try:
            kernel = pack(inputs, weight, *rest)
            kernel(inputs[:1])
        except (AttributeError, RuntimeError, TypeError):  # The operators are private, and take only plain cases.
            return None
        return kernel


def _pack_convolution(
    example: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Kernel:
    geometry = (list(padding), list(stride), list(dilation), groups)
    if weight.dtype == torch.bfloat16 and weight.shape[1] == 3 and groups == 1:
        # The processor multiplies bfloat16 in pairs, and an odd channel out takes a slower kernel.
        stem = _pack_direct(_with_fourth_channel(example), _with_fourth_channel(weight), bias, *geometry)
        return lambda inputs: stem(_with_fourth_channel(inputs))
    direct = _pack_direct(example, weight, bias, *geometry)
    if geometry == ([1, 1], [1, 1], [1, 1], 1) and Winograd.suits(weight):
        return Winograd(weight, bias, direct, _pack_products)
    return direct


def _with_fourth_channel(tensor: Tensor) -> Tensor:
    return nn.functional.pad(tensor.permute(0, 2, 3, 1), (0, 1)).permute(0, 3, 1, 2)


def _pack_products(example: Tensor, weight: Tensor, groups: int) -> Kernel:
    return _pack_direct(example, weight, None, [0, 0], [1, 1], [1, 1], groups)


def _pack_direct(example: Tensor, weight: Tensor, bias: Tensor | None, *geometry: object) -> Kernel:
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(example.shape))
    return lambda inputs: torch.ops.mkldnn._convolution_pointwise(
        inputs.contiguous(memory_format=torch.channels_last), packed, bias, *geometry, "none", [], ""
    )


def _pack_linear(example: Tensor, weight: Tensor, bias: Tensor | None = None) -> Kernel:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, example.numel() // example.shape[-1])
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), packed, bias, "none", [], "")
