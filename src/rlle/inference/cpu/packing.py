"""Layers whose weights are packed once for oneDNN's kernels. PyTorch would rearrange them for every batch."""

import platform
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlle.inference.cpu.attention import attention

Kernel = Callable[[Tensor], Tensor]

_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2e-2}


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    on_x86 = device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
    return on_x86 and dtype in _TOLERANCES and torch.backends.mkldnn.is_available()


class Packed(TorchFunctionMode):
    """Runs `network` with packed weights, wherever they give PyTorch's own result. For inference only.

    oneDNN's layout depends on the batch size and the number of threads, and a layout that does not fit can be fifty
    times slower than none. So the weights are packed for single images and for full batches, and the rest runs plainly.
    """

    def __init__(self, network: nn.Module, batch_size: int) -> None:
        self._network, self._batch_sizes = network, (1, batch_size)
        # By identity, so that a weight that the network computes as it runs is left alone.
        self._kernels: dict[int, dict[object, Kernel | None]] = {id(weight): {} for weight in network.parameters()}
        self._packers: dict[object, Any] = {torch.conv2d: _pack_convolution}
        if torch.backends.cpu.get_cpu_capability() == "AVX512":  # With AVX2 alone, PyTorch's own is faster.
            self._packers[nn.functional.linear] = _pack_linear

    def __call__(self, inputs: Tensor) -> Tensor:
        with self if len(inputs) in self._batch_sizes else nullcontext():
            outputs: Tensor = self._network(inputs)
        return outputs

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is nn.functional.scaled_dot_product_attention:
            return attention(*arguments, **(options or {}))
        known = self._kernels.get(id(arguments[1])) if function in self._packers and not options else None
        if known is None or not arguments[0].numel():
            return function(*arguments, **(options or {}))
        inputs, weight, *rest = arguments
        use = (inputs.shape, torch.get_num_threads(), *map(id, rest[:1]), *map(str, rest[1:]))
        if use not in known:
            known[use] = self._verified(function, inputs.to(weight.dtype), weight, rest)
        kernel = known[use]
        return function(*arguments) if kernel is None else kernel(inputs.to(weight.dtype))

    def _verified(self, function: Any, inputs: Tensor, weight: Tensor, rest: list[Any]) -> Kernel | None:
        """The operators are private to PyTorch and may change, so each kernel must first match the public one."""
        if rest and rest[0] is not None and id(rest[0]) not in self._kernels:
            return None
        try:
            kernel: Kernel = self._packers[function](inputs, weight, *rest)
            actual = kernel(inputs)
        except (AttributeError, RuntimeError, TypeError):
            return None
        expected = function(inputs, weight, *rest)
        tolerance = _TOLERANCES[weight.dtype] * expected.abs().max()
        return kernel if actual.shape == expected.shape and (actual - expected).abs().max() <= tolerance else None


def _pack_linear(example: Tensor, weight: Tensor, bias: Tensor | None = None) -> Kernel:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, example.numel() // example.shape[-1])
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), packed, bias, "none", [], "")


def _pack_convolution(
    example: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Kernel:
    geometry = (list(padding), list(stride), list(dilation), groups)
    if weight.dtype == torch.bfloat16 and weight.shape[1] == 3 and groups == 1:
        # The processor multiplies bfloat16 in pairs, and an odd channel out takes a slower kernel.
        stem = _pack_direct(_with_fourth_channel(example), _with_fourth_channel(weight), bias, *geometry)
        return lambda inputs: stem(_with_fourth_channel(inputs))
    return _pack_direct(example, weight, bias, *geometry)


def _with_fourth_channel(tensor: Tensor) -> Tensor:
    return nn.functional.pad(tensor.permute(0, 2, 3, 1), (0, 1)).permute(0, 3, 1, 2)


def _pack_direct(example: Tensor, weight: Tensor, bias: Tensor | None, *geometry: object) -> Kernel:
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(example.shape))
    return lambda inputs: torch.ops.mkldnn._convolution_pointwise(
        inputs.contiguous(memory_format=torch.channels_last), packed, bias, *geometry, "none", [], ""
    )
