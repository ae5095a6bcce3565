"""A backbone on PyTorch's fast path, on any device."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from rlle.inference.cpu.folding import for_inference
from rlle.inference.encoder import Encoded, Encoder, PatchTap
from rlle.models.ensemble import Classifier, Normalise
from rlle.models.graft import example_images
from rlle.runtime.device import Compute, to_device
from rlle.runtime.streams import copy_to_host
from rlle.runtime.versions import code_digest


class TorchBackend:
    def __init__(self, classifier: Classifier, compute: Compute, patch_tap: PatchTap | None) -> None:
        self._classifier = classifier
        self._compute = compute
        self._tap = patch_tap

    @property
    def identity(self) -> str:
        compute = self._compute
        code = code_digest(("inference/backends/pytorch.py", "inference/cpu/*.py"), ("torch",))
        batch_size = compute.batch_size_at(self._classifier.preprocessing.size)  # Kernels round differently at each.
        return f"{code} {compute.device.type} {compute.precision} {batch_size}"

    def prepare(self) -> None:
        _ = self._encoder

    def launch(self, pixels: np.ndarray) -> Callable[[], Encoded]:
        encoder = self._encoder
        with torch.inference_mode(), self._compute.autocast():
            outputs = encoder(to_device(torch.from_numpy(pixels), self._compute.device))
            copies = {name: copy_to_host(tensor) for name, tensor in outputs.items()}
        return lambda: Encoded(**{name: arrived() for name, arrived in copies.items()})

    @cached_property
    def _encoder(self) -> Encoder:
        compute = self._compute
        preprocessing = self._classifier.preprocessing
        layer = self._tap.layer.name if self._tap else None
        bank = self._tap.bank if self._tap else None
        with compute.kernels():
            backbone = for_inference(self._classifier.backbone, example_images(preprocessing.size, 1), compute, layer)
            search = bank.search(compute.device, compute.dtype) if bank else None
            normalise = Normalise(preprocessing).to(compute.device)
        return Encoder(normalise, backbone, search, is_tapped=layer is not None)
