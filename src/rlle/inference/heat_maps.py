"""Where a picture is strange: each patch's distance to the training images' patches.

A `local` model has those in its bank. For any other, they come from a few similar training images.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from rlle.core.patch_bank import nearest_distances, patch_vectors
from rlle.core.scaling import Scaling
from rlle.data.images.preprocessing import Preprocessing
from rlle.models.ensemble import Classifier, Normalise
from rlle.models.graft import example_images
from rlle.models.patch_layers import find_patch_layer, run_tapped, tap
from rlle.runtime.device import Compute

_BATCH_SIZE = 4
# Of the training images' own patches, the first share stays cold, and only the rest of the second is as hot as can be.
_COLD = 0.8
_HOT = 0.999
_PATCHES_TO_COMPARE = 32
# The same limits for a bank, in deviations from a calibration image's usual strangeness.
_COLD_SCORE = -1.0
_HOT_SCORE = 3.0
_MOST_CELLS = 128


def bank_heat_maps(distances: Tensor, sections: Tensor, usual: Scaling) -> list[Tensor]:
    """Return [rows, columns] from 0 to 1 for each image.

    Args:
        distances: To a bank, [images, rows, columns, sections].
        sections: That of each image's predicted class, [images].
        usual: The strangeness of the calibration images of each image's kind.
    """
    return [
        _heat(own[:, :, section], mean + _COLD_SCORE * deviation, mean + _HOT_SCORE * deviation)
        for own, section, mean, deviation in zip(distances, sections, usual.mean, usual.deviation, strict=True)
    ]


def over_picture(heat: Tensor, preprocessing: Preprocessing, size: tuple[int, int]) -> Tensor:
    """Turn a map of the backbone's input into one of the whole picture. Padding goes, and what a crop drops is cold.

    Args:
        heat: [rows, columns].
        preprocessing: How the picture became the input.
        size: The picture's width and height.
    """
    height, width = preprocessing.resized(size)
    down = height / preprocessing.size[0]
    across = width / preprocessing.size[1]
    if down == across == 1:
        return heat
    # At twice the grid's resolution, since the picture's edges fall inside its cells.
    rows = min(max(1, round(2 * down * heat.shape[0])), _MOST_CELLS)
    columns = min(max(1, round(2 * across * heat.shape[1])), _MOST_CELLS)
    places = affine_grid(torch.tensor([[[across, 0, 0], [0, down, 0]]]), [1, 1, rows, columns], align_corners=False)
    sampled = grid_sample(heat[None, None], places, padding_mode="border", align_corners=False)[0, 0]
    return sampled * (places[0].abs().amax(2) <= 1)


def patch_features(classifier: Classifier, pixels: Sequence[np.ndarray], compute: Compute) -> list[Tensor]:
    """Map uint8 crops to unit vectors [rows, columns, channels]. The list is empty if no layer has a grid.

    Args:
        classifier: Its backbone moves to the device.
        pixels: Each is [height, width, 3].
        compute: The device and the precision.
    """
    size = classifier.preprocessing.size
    with compute.kernels():
        backbone = classifier.backbone.to(compute.device)
        normalise = Normalise(classifier.preprocessing).to(compute.device)
        layer = find_patch_layer(backbone, example_images(size, 1).to(compute.device))
    if layer is None:
        return []
    vectors: list[Tensor] = []
    with tap(backbone, layer.name, size), torch.inference_mode(), compute.autocast():
        for start in range(0, len(pixels), _BATCH_SIZE):
            batch = torch.from_numpy(np.stack(pixels[start : start + _BATCH_SIZE])).to(compute.device)
            _, grids = run_tapped(backbone, normalise(batch))
            vectors += patch_vectors(grids).cpu()
    return vectors


def heat_maps(images: Sequence[Tensor], references: Sequence[Tensor]) -> list[Tensor]:
    """Return [rows, columns] from 0 to 1 for each image, scaled by how far the references are from each other.

    Args:
        images: What `patch_features` gave for the images to explain.
        references: The same for two or more training images.
    """
    bank = torch.stack(list(references)).flatten(1, 2)  # [references, patches, channels]
    step = max(1, bank.shape[1] // _PATCHES_TO_COMPARE) | 1  # Odd, so that it does not keep to a few columns.
    usual = []
    for index, patches in enumerate(bank):
        cosines = torch.einsum("pc,rqc->prq", patches[index % step :: step], bank)
        usual.append(nearest_distances(cosines.index_fill(1, torch.tensor(index), -1).flatten(1)))
    cold, hot = torch.cat(usual).quantile(torch.tensor([_COLD, _HOT]))
    return [_heat(nearest_distances(image @ bank.flatten(0, 1).T), cold, hot) for image in images]


def _heat(distances: Tensor, cold: Tensor, hot: Tensor) -> Tensor:
    # A picture that is strange all over still shows where it is strangest.
    span = distances.max().maximum(hot) - cold
    return ((distances - cold) / span.clamp_min(1e-6)).clamp(0, 1).float()
