"""The max pooling of a ResNet's stem. PyTorch's also records where each maximum was, which inference never reads."""

from typing import Any

import torch
from torch import Tensor, nn


def max_pool(inputs: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, **options: Any) -> Any:
    """Like `nn.functional.max_pool2d`, and faster for windows of 3 that halve an even size."""
    geometry = (kernel_size, stride, padding, options.get("dilation", 1))
    usual = geometry == (3, 2, 1, 1) and not options.get("ceil_mode") and not options.get("return_indices")
    if not usual or inputs.ndim != 4 or not inputs.numel() or inputs.shape[2] % 2 or inputs.shape[3] % 2:
        return nn.functional.max_pool2d(inputs, kernel_size, stride, padding, **options)
    values = inputs.permute(0, 2, 3, 1)  # [batch, height, width, channels]
    # Without a sign, as after a ReLU, floats sort like their bits, and those need no conversion.
    if values.dtype == torch.bfloat16 and (bits := values.view(torch.int16)).amin() >= 0:
        values = bits
    return _halved(_halved(values, 1), 2).view(inputs.dtype).permute(0, 3, 1, 2)


def _halved(values: Tensor, axis: int) -> Tensor:
    even, odd = values.unflatten(axis, (-1, 2)).unbind(axis + 1)
    peaks = torch.maximum(even, odd)
    later = peaks.narrow(axis, 1, peaks.shape[axis] - 1)
    torch.maximum(later, odd.narrow(axis, 0, later.shape[axis]), out=later)
    return peaks
