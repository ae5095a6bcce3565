"""The network from pixels to features, and the names of what it gives. Every backend runs it, and so does `export`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.core.patch_bank import BankSearch, PatchBank, PatchLayer, patch_vectors, strangeness_of
from rlle.models.ensemble import Classifier, Normalise
from rlle.models.light_copy import light_copy
from rlle.models.patch_layers import run_tapped, tap


class Encoded(NamedTuple):
    """What one pass of a backbone makes of some images, in float32."""

    features: Tensor  # [images, features]
    patches: Tensor | None = None  # [images, rows, columns, channels], from a `PatchTap` without a bank
    distances: Tensor | None = None  # [images, rows, columns, sections], from one with a bank

    @property
    def strangeness(self) -> Tensor | None:
        """How far each image's strangest patches are from the bank, [images, sections]."""
        return None if self.distances is None else strangeness_of(self.distances)

    @property
    def present(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._asdict().items() if tensor is not None}

    def first(self, count: int) -> "Encoded":
        return Encoded(**{name: tensor[:count] for name, tensor in self.present.items()})


@dataclass(frozen=True)
class PatchTap:
    """Asks the same pass for a layer's patches or, with a `bank`, for their distances to it."""

    layer: PatchLayer
    bank: PatchBank | None = None

    @classmethod
    def of(cls, model: Checkpoint) -> "PatchTap | None":
        """Return what a model needs for its verdicts."""
        return cls(model.bank.layer, model.bank) if model.bank else None


def no_images(features: int, patch_tap: PatchTap | None) -> Encoded:
    """Return what a batch without a readable image gives. It shows which fields there are, and their shapes."""
    if patch_tap is None:
        return Encoded(torch.empty(0, features))
    grid = (0, patch_tap.layer.rows, patch_tap.layer.columns)
    if patch_tap.bank is None:
        return Encoded(torch.empty(0, features), patches=torch.empty(*grid, patch_tap.layer.channels))
    return Encoded(torch.empty(0, features), distances=torch.empty(*grid, patch_tap.bank.section_count))


class Encoder(nn.Module):
    """Maps uint8 pixels [batch, height, width, 3] to the fields of `Encoded` that it has, by name.

    Args:
        normalise: Turns the pixels into the backbone's input.
        backbone: It has a `tap` if `is_tapped`.
        search: The bank to compare the tapped patches with.
    """

    def __init__(
        self, normalise: Normalise, backbone: Callable[[Tensor], Tensor], search: BankSearch | None, *, is_tapped: bool
    ) -> None:
        super().__init__()
        self.normalise = normalise
        self.backbone = backbone
        self._search = search
        self._is_tapped = is_tapped

    @classmethod
    def plain(cls, classifier: Classifier, patch_tap: PatchTap | None) -> "Encoder":
        """Return one for the CPU, in float32, that can be traced. The classifier stays as it is."""
        backbone = light_copy(classifier.backbone)
        if patch_tap:
            tap(backbone, patch_tap.layer.name, classifier.preprocessing.size)
        search = patch_tap.bank.search(torch.device("cpu")) if patch_tap and patch_tap.bank else None
        return cls(Normalise(classifier.preprocessing), backbone, search, is_tapped=patch_tap is not None)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        images = self.normalise(pixels)
        if not self._is_tapped:
            return {"features": self.backbone(images).flatten(1).float()}
        features, grids = run_tapped(self.backbone, images)
        if self._search is None:
            return {"features": features.float(), "patches": patch_vectors(grids).float()}
        return {"features": features.float(), "distances": self._search.distances(patch_vectors(grids)).float()}
