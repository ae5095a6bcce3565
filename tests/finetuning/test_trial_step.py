"""The step that an accelerator must get right before it trains a backbone."""

from pathlib import Path

import pytest
import torch
from helpers import ok, run, tensors_of, tiny_network
from pretend import pretend_accelerator
from torch.nn import functional

from rlle.data.images.preprocessing import Preprocessing
from rlle.finetuning.training import trial_step
from rlle.finetuning.training.trial_step import TrialStep, errors_of
from rlle.models.backbones.scratch_family import NETWORKS
from rlle.runtime.device import Compute

PREPROCESSING = Preprocessing(size=(32, 32), resize=32, interpolation="bicubic", mean=(0.5,) * 3, std=(0.25,) * 3)


def misread_images(images, grid, **options):
    return functional.grid_sample(images.flip(1), grid, **options)


def wrong_activation(maps, **_):
    return functional.leaky_relu(maps, 0.5)


def wrong_gradient_of_the_gains(maps, mean, variance, weight, **options):
    """The forward pass is right, and so is every other gradient."""
    weight = weight.detach() + 3 * (weight - weight.detach())
    return functional.batch_norm(maps, mean, variance, weight, **options)


def wrong_in_half_precision(maps, **_):
    return maps.relu() * (torch.nan if maps.dtype == torch.bfloat16 else 1)


def zero_gradients_in_half_precision(maps, **_):
    return maps.relu().detach() + 0 * maps if maps.dtype == torch.bfloat16 else maps.relu()


def missing(*_, **__):
    raise NotImplementedError("The operator 'aten::grid_sampler_2d' is not currently implemented")


BUGS = {
    "in fp32, its augmented images are off by": ("grid_sample", misread_images),
    "in fp32, its features are off by": ("relu", wrong_activation),
    "in fp32, its gradients are off by 200%": ("batch_norm", wrong_gradient_of_the_gains),
    "in bf16, its features are not finite": ("relu", wrong_in_half_precision),
    "can't run a training step of this network: The operator 'aten::grid_sampler_2d'": ("grid_sample", missing),
}


@pytest.mark.parametrize("finding", BUGS)
def test_a_named_device_with_a_bad_kernel_is_an_error(task, no_work, finding):
    with pretend_accelerator("cuda") as accelerator:
        accelerator.kernels = dict([BUGS[finding]])
        error = run(*task.finetune, "--device", "cuda").error
    assert finding in error and "use --device cpu" in error
    assert not Path("rlle.safetensors").exists()


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("mode", ["auto", "joint"])
def test_auto_goes_on_with_the_cpu_and_gives_its_model(task, kind, mode):
    command = [*task.finetune, "--mode", mode, "--epochs", 1, "--head-steps", 5]
    with pretend_accelerator(kind) as accelerator:
        accelerator.kernels = {"grid_sample": misread_images}
        result = ok(*command, "-o", "fallen")
    assert f"The device {kind} disagrees with the CPU on a trial step" in result.err
    assert "Going on with the CPU" in result.err and "on this GPU" not in result.err
    assert (result.json["environment"]["device"], result.json["environment"]["precision"]) == ("cpu", "fp32")
    ok(*command, "--device", "cpu", "-o", "plain")
    assert Path("fallen").read_bytes() == Path("plain").read_bytes()


def test_a_frozen_backbone_needs_no_trial_and_a_passed_one_leaves_no_trace(task, monkeypatch):
    command = [*task.finetune, "--epochs", 1, "--head-steps", 5, "--precision", "fp32"]
    with pretend_accelerator("cuda"):
        assert "Checking the device" not in ok(*command, "--mode", "heads", "-o", "frozen").err
        state = torch.get_rng_state()
        assert "Checking the device" in ok(*command, "-o", "checked").err
        assert torch.equal(torch.get_rng_state(), state)
        monkeypatch.setattr(TrialStep, "fault_of", lambda *_: None)
        ok(*command, "-o", "unchecked")
    torch.testing.assert_close(tensors_of("checked"), tensors_of("unchecked"), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["resnet20", "mlp", "pretrained"])
def test_a_sound_device_passes(name, precision):
    backbone = tiny_network() if name == "pretrained" else NETWORKS[name](32)
    trial = TrialStep(backbone, PREPROCESSING, "crop-flip", batch_statistics=name != "pretrained")
    assert trial.fault_of(Compute(torch.device("cuda"), precision, None, 1)) is None


def test_gradients_that_vanish_in_half_precision_fail_however_much_rounding_is_allowed(monkeypatch):
    monkeypatch.setattr(trial_step, "_ROUNDING_ALLOWANCE", 1000)
    trial = TrialStep(tiny_network(), PREPROCESSING, "none", batch_statistics=False)
    with pretend_accelerator("cuda") as accelerator:
        accelerator.kernels = {"relu": zero_gradients_in_half_precision}
        assert "in bf16, some of its gradients vanish" in trial.fault_of(Compute(torch.device("cuda"), "bf16", None, 1))


def test_the_error_of_the_gradients_is_the_worst_tensors_unless_it_is_negligible():
    large, small, zero = torch.tensor([30.0, 40.0]), torch.tensor([1.0]), torch.tensor([0.0])
    expected = {"gradients": [large, small, zero]}
    assert errors_of({"gradients": [large, 1.5 * small, zero]}, expected) == {"gradients": 0.5}
    assert errors_of({"gradients": [large, small, zero + 0.05]}, expected)["gradients"] == pytest.approx(0.1, rel=1e-3)
