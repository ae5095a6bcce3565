"""How far features lie from a linear classifier's decision boundaries."""

import torch
from torch import Tensor


def boundary_margin(logits: Tensor, weight: Tensor, radius: Tensor) -> Tensor:
    """Return fDBD's score [images]: the mean distance to the predicted class's boundaries, over `radius`.

    `logits` [images, classes] come from `weight` [classes, features]. `radius` is each image's distance from the
    training images' mean.
    """
    peak, top = logits.max(1)
    separations = torch.cdist(weight[top], weight)  # [images, classes]
    distances = torch.where(separations > 0, (peak[:, None] - logits) / separations, 0)
    return distances.sum(1) / max(1, len(weight) - 1) / radius.clamp_min(1e-12)
