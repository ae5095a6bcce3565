"""Data augmentation by random crops, shifts and flips, for a whole batch at once on its device."""

import torch
from torch import Tensor

from rlle.runtime.device import memory_format_on, to_device
from rlle.settings import Augmentation

# The side of the part that is kept, as a share of the image. Around 1, so that scoring sees the same scale.
_ZOOM = (0.75, 1.1)
_STRETCH = 0.1
_SHIFT = 0.1
# `shift` moves by whole pixels and never resamples: up to 4 in 32, as is usual for CIFAR.
_SIDE_OVER_PADDING = 8
# The largest share of a pixel that is replaced by the mean around it.
_MOST_BLUR = 0.5


def augment(images: Tensor, kind: Augmentation, batch: int | None = None, rows: slice = slice(None)) -> Tensor:
    """Zoom, stretch, shift and perhaps mirror each of images [batch, 3, height, width], by torch's generator.

    Where the images are the `rows` of a larger `batch`, they get the draws that they would get in it.
    """
    if kind == "none":
        return images
    count = batch or len(images)
    if kind.startswith("shift"):
        sides = torch.tensor(images.shape[:1:-1])
        reach = sides // _SIDE_OVER_PADDING
        scale, shift = torch.ones(count, 2), ((torch.rand(count, 2) * (2 * reach + 1)).floor() - reach) * 2 / sides
    else:
        stretch = torch.empty(count, 1).uniform_(-_STRETCH, _STRETCH) * torch.tensor([1, -1])
        scale = torch.empty(count, 1).uniform_(*_ZOOM) * stretch.exp()  # [batch, (x, y)]
        shift = torch.empty(count, 2).uniform_(-1, 1) * (1 - scale).clamp_min(_SHIFT)
    if kind.endswith("flip"):
        scale[:, 0] *= torch.randint(2, (count,)) * 2 - 1
    affine = torch.cat([torch.diag_embed(scale), shift[..., None]], dim=2)[rows]  # [batch, 2, 3]
    grid = _grid(to_device(affine.contiguous(), images.device), *images.shape[2:])
    warped = torch.nn.functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    return warped.contiguous(memory_format=memory_format_on(images.device))


def softened(images: Tensor, chosen: range, batch: int, rows: slice = slice(None)) -> Tensor:
    """Blur the `chosen` images of a batch a little, each by its own amount. `batch` and `rows` are as for `augment`.

    Repulsion images often came through another resize. A network would learn to know them by their sharpness alone.
    """
    amounts = torch.zeros(batch)
    amounts[chosen.start : chosen.stop].uniform_(0, _MOST_BLUR)
    blurred = torch.nn.functional.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
    return images.lerp(blurred, to_device(amounts[rows].contiguous(), images.device)[:, None, None, None])


def _grid(affine: Tensor, height: int, width: int) -> Tensor:
    """Return where each pixel is read from, [batch, height, width, 2], for affine maps that don't rotate."""
    across, down = (
        affine[:, axis, axis, None] * ((2 * torch.arange(side, device=affine.device) + 1) / side - 1)
        + affine[:, axis, 2:]
        for axis, side in enumerate((width, height))
    )
    return torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), dim=3)
