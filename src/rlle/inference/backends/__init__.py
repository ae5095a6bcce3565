"""The libraries that run an `Encoder`. Each has a file here, and a row in `choose_backend`."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from rlle.inference.backends.openvino import OpenVinoBackend
from rlle.inference.backends.pytorch import TorchBackend
from rlle.inference.encoder import Encoded, PatchTap
from rlle.models.ensemble import Classifier
from rlle.runtime.device import Compute


class Backend(Protocol):
    """Any thread may use it."""

    @property
    def identity(self) -> str:
        """Changes with all that decides its arithmetic, apart from the model itself. It is part of the cache's key."""

    def prepare(self) -> None:
        """Build the network, if that is not done. A run that finds all its features in the cache never does."""

    def launch(self, pixels: np.ndarray) -> Callable[[], Encoded]:
        """Start on uint8 [images, height, width, 3]. The function that is returned waits for the result on the CPU."""


def choose_backend(classifier: Classifier, compute: Compute, patch_tap: PatchTap | None) -> Backend:
    if compute.runtime == "openvino":
        return OpenVinoBackend(classifier, compute, patch_tap)
    return TorchBackend(classifier, compute, patch_tap)
