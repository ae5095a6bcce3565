"""One tiny training step on an accelerator, compared with the CPU's before a backbone is trusted to it."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from rlle.data.images.augmentation import augment
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.images.textures import texture
from rlle.errors import first_line
from rlle.inference.cpu.folding import laid_out
from rlle.models.ensemble import Normalise
from rlle.runtime.device import Compute, to_device
from rlle.settings import Augmentation

_IMAGES = 2  # The fewest that BatchNorm can train on.
# Relative errors. Rounding stays far below these, and a wrong kernel lands near 1 or above.
_TOLERANCES = {"augmented images": 0.01, "features": 0.05, "gradients": 0.25}
# Half precision may be off by this many times the effect of rounding the weights and the images to it.
_ROUNDING_ALLOWANCE = 10
# Some gradients are zero but for rounding. Their errors count against this share of the whole gradient.
_NEGLIGIBLE_GRADIENT = 0.01
# A gradient has vanished if it has under this share of its length, or is all zeros where it should have this share.
_LEAST_GRADIENT = 0.2
_ZERO_GRADIENT = 1e-4

# What a step computed, under the names in `_TOLERANCES`, as float32 on the CPU.
Results = dict[str, list[Tensor]]


@dataclass(frozen=True)
class TrialStep:
    """It works on copies, so neither the backbone nor any random generator changes."""

    backbone: nn.Module
    preprocessing: Preprocessing
    augmentation: Augmentation
    batch_statistics: bool
    """Whether BatchNorm trains. Dropout stays off, since each device draws it in its own way."""

    def fault_of(self, compute: Compute) -> str | None:
        """Say what is wrong with the device, as the rest of a sentence that starts with its name; None if nothing."""
        exact = replace(compute, precision="fp32")
        expected = self.run(replace(exact, device=torch.device("cpu")))
        try:
            fault = _disagreement(self.run(exact), expected, _TOLERANCES, "fp32")
            if fault:
                return fault
            if compute.precision == "fp32":
                return None
            # How much rounding matters differs a hundredfold among networks, so it is measured.
            rounding = errors_of(self.run(exact, rounded_to=compute.dtype), expected)
            tolerances = {name: least + _ROUNDING_ALLOWANCE * rounding[name] for name, least in _TOLERANCES.items()}
            actual = self.run(compute)
            fault = _disagreement(actual, expected, tolerances, compute.precision)
            return fault or _lost_gradients(actual, expected, compute.precision)
        except Exception as error:  # The CPU has just run the same step, so the device is to blame.
            return f"can't run a training step of this network: {first_line(error)}"

    def run(self, compute: Compute, rounded_to: torch.dtype = torch.float32) -> Results:
        """Augment a few generated images, and pass them forwards and backwards, as the trainer would."""
        device = compute.device
        with compute.kernels(), torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            network = self._copy_on(device, rounded_to)
            normalise = Normalise(self.preprocessing).to(device)
            images = augment(normalise(to_device(self._pixels(), device)), self.augmentation)
            with compute.autocast():
                features = network(images.to(rounded_to).float()).flatten(1).float()
            direction = torch.randn(features.shape) / features.numel() ** 0.5
            (features * to_device(direction, device)).sum().backward()
            gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
            results = {"augmented images": [images], "features": [features], "gradients": gradients}
            return {name: [tensor.detach().cpu() for tensor in tensors] for name, tensors in results.items()}

    def _copy_on(self, device: torch.device, rounded_to: torch.dtype) -> nn.Module:
        network = copy.deepcopy(self.backbone).eval().to(device)
        for parameter in network.parameters():
            parameter.data = parameter.data.to(rounded_to).float()
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.training = self.batch_statistics
        return laid_out(network)

    def _pixels(self) -> Tensor:
        """Return uint8 [images, height, width, 3]."""
        rng = np.random.default_rng(0)
        height, width = self.preprocessing.size
        pictures = [texture(rng, max(height, width)).resize((width, height)) for _ in range(_IMAGES)]
        return torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures]))


def errors_of(actual: Results, expected: Results) -> dict[str, float]:
    """Return each result's relative error. Of the gradients it is the worst tensor's, so a small layer can't hide."""
    errors = {}
    for name, references in expected.items():
        norms = torch.stack([reference.norm() for reference in references])
        distances = torch.stack([torch.dist(*pair) for pair in zip(actual[name], references, strict=True)])
        scales = norms.clamp_min(_NEGLIGIBLE_GRADIENT * norms.norm()).clamp_min(torch.finfo(norms.dtype).tiny)
        errors[name] = (distances / scales).max().item()
    return errors


def _lost_gradients(actual: Results, expected: Results, precision: str) -> str | None:
    """Rounding may turn a gradient far aside, so far that zeros would be within the tolerance. It never shrinks it."""
    own, exact = (torch.stack([each.norm() for each in results["gradients"]]) for results in (actual, expected))
    matters = exact > _NEGLIGIBLE_GRADIENT * exact.norm()
    if (matters & (own < _LEAST_GRADIENT * exact)).any() or (
        (own == 0) & (exact > _ZERO_GRADIENT * exact.norm())
    ).any():
        return f"disagrees with the CPU on a trial step: in {precision}, some of its gradients vanish"
    return None


def _disagreement(actual: Results, expected: Results, tolerances: dict[str, float], precision: str) -> str | None:
    for name, error in errors_of(actual, expected).items():
        if not error <= tolerances[name]:
            amount = f"are off by {error:.0%}" if np.isfinite(error) else "are not finite"
            return f"disagrees with the CPU on a trial step: in {precision}, its {name} {amount}"
    return None
