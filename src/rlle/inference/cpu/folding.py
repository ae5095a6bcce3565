"""A copy of a backbone for inference, with each BatchNorm folded into the convolution before it."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from rlle.inference.cpu.packing import Packed, can_pack
from rlle.models.light_copy import light_copy
from rlle.models.patch_layers import tap
from rlle.runtime.device import Compute, memory_format_on

# By exact type: a subclass may compute anything. timm's pad differently, or add an activation.
_CONVOLUTIONS = ("Conv2d", "Conv2dSame")
_NORMS = ("BatchNorm2d", "BatchNormAct2d")
_TOLERANCE = 1e-3


def for_inference(
    backbone: nn.Module, example: Tensor, compute: Compute, patch_layer: str | None = None
) -> Callable[[Tensor], Tensor]:
    """Return a copy on the device with BatchNorm folded, and its weights laid out and packed at the precision.

    Args:
        backbone: The network, which stays as it is.
        example: An input, [1, 3, height, width].
        compute: The device, the precision and the batch size.
        patch_layer: A layer to tap, for `run_tapped`.
    """
    size = (example.shape[2], example.shape[3])
    network = fold_batch_norm(backbone, example)
    if patch_layer is not None:
        tap(network, patch_layer, size)
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear | nn.MultiheadAttention):
            # Autocast would convert these for every batch. Norms and embeddings stay in float32.
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(compute.dtype)
    network = laid_out(network.to(compute.device))
    batch_size = compute.batch_size_at(size)
    return Packed(network, batch_size) if can_pack(compute.device, compute.dtype) else network


def laid_out(network: nn.Module) -> nn.Module:
    """Put the convolutions' weights in the memory format that suits their device."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=memory_format_on(module.weight.device))
    return network


@torch.no_grad()
def fold_batch_norm(backbone: nn.Module, example: Tensor) -> nn.Module:
    """Return a copy in which each BatchNorm that follows a convolution is merged into it.

    The pairs are found by running `example`, which works where tracing does not. If a convolution's output
    had a second use, the result shows it, and the copy is left unfolded.
    """
    network = light_copy(backbone)
    if not any(type(module).__name__ in _NORMS for module in network.modules()):
        return network
    example = example.to(next(network.parameters()).device)
    pairs, expected = _find_pairs(network, example)
    for convolution, name in pairs:
        norm = network.get_submodule(name)
        assert isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        network.set_submodule(name, getattr(norm, "act", nn.Identity()))
    tolerance = _TOLERANCE * (10 if example.is_cuda else 1)  # TensorFloat-32 keeps about three digits.
    same = (network(example) - expected).abs().max() <= tolerance * expected.abs().max()
    return network if same else light_copy(backbone)


def _find_pairs(network: nn.Module, example: Tensor) -> tuple[list[tuple[nn.Conv2d, str]], Tensor]:
    names = {module: name for name, module in network.named_modules()}
    calls: Counter[nn.Module] = Counter()
    latest: list[tuple[nn.Conv2d, Tensor]] = []
    pairs: list[tuple[nn.Conv2d, nn.Module]] = []

    def record(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            latest[:] = [(module, output)]
        elif latest and latest[0][1] is inputs[0] and module.running_mean is not None:
            pairs.append((latest[0][0], module))

    with ExitStack() as hooks:
        for module in names:
            if type(module).__name__ in _CONVOLUTIONS + _NORMS:
                hooks.enter_context(module.register_forward_hook(record))
        output = network(example)
    return [(convolution, names[norm]) for convolution, norm in pairs if calls[convolution] == calls[norm] == 1], output
