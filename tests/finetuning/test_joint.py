import json
import os
import re
import select
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import COMMAND, ok, overriding, run, tensors_of

import rlle
from rlle.data.images import augmentation
from rlle.data.images.augmentation import augment
from rlle.finetuning.training import backbone, batches, resuming
from rlle.finetuning.training.objective import Objective

BACKBONE = "members.0.backbone."


@pytest.fixture
def command(task):
    return [*task.finetune, "--mode", "joint", "--epochs", 2, "--device", "cpu", "--precision", "fp32"]


def interrupt_at(monkeypatch, step):
    calls = iter(range(10**6))

    def failing(*arguments):
        if next(calls) == step:
            raise KeyboardInterrupt
        return augment(*arguments)

    monkeypatch.setattr(backbone, "augment", failing)


def test_weights_move_at_their_own_rates_and_statistics_stay_frozen(task, command):
    ok(*command, "--backbone-lr", 1e-6)
    ok(*task.finetune, "--holdout", 0.15, "-o", "heads.safetensors")
    before, after = tensors_of("heads.safetensors"), tensors_of("rlle.safetensors")
    moved = {name: (after[name] - before[name]).abs().max().item() for name in before if "members" in name}
    assert all(distance == 0 for name, distance in moved.items() if "running_" in name)
    # Adam moves a weight by about the learning rate per step at most, and there are 10 steps.
    assert 1e-6 < moved[BACKBONE + "conv1.0.weight"] < 1e-5
    assert 1e-3 < moved["members.0.heads.weight"] < 1e-2


def test_calibration_uses_the_finetuned_backbone(task, command):
    ok(*command, "--backbone-lr", 1e-3, "--val", task.test)
    stored = tensors_of("rlle.safetensors")["calibration.epistemic"].tolist()
    assert [row["epistemic"] for row in ok("score", task.test).rows] == pytest.approx(stored, rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns_and_saves_float32(task, command, precision):
    report = ok(*command, "--precision", precision, "--epochs", 1, "--head-lr", 0.01).json
    assert report["calibration"]["accuracy"] > 0.9
    assert tensors_of("rlle.safetensors")[BACKBONE + "conv1.0.weight"].dtype == torch.float32


def test_an_interrupted_run_resumes_to_the_same_file(command, monkeypatch):
    ok(*command, "-o", "unbroken.safetensors")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 4)
        stopped = run(*command, expect=130)
    assert "Stopped after step 4" in stopped.err
    assert not Path("rlle.safetensors").exists()

    assert "differs in seed" in run(*command, "--resume", "--seed", 1).error
    resumed = ok(*command, "--resume")
    assert "Finetuning the backbone: 6 steps" in resumed.err
    assert Path("rlle.safetensors").read_bytes() == Path("unbroken.safetensors").read_bytes()
    assert not Path("rlle.safetensors.resume").exists()


def test_a_run_without_resume_sets_the_unfinished_one_aside(command, monkeypatch):
    interrupt_at(monkeypatch, 2)
    run(*command, expect=130)
    unfinished = Path("rlle.safetensors.resume").read_bytes()
    assert "Starting afresh" in ok(*command).err
    assert Path("rlle.safetensors.resume.bak").read_bytes() == unfinished


def test_a_damaged_snapshot_is_refused(command):
    Path("rlle.safetensors.resume").write_bytes(b"junk")
    assert "damaged" in run(*command, "--resume").error


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_a_killed_process_keeps_the_old_model_and_resumes(command, model, stop, code):
    command = [*command, "--epochs", 6]
    ok(*command, "-o", "unbroken.safetensors")
    Path("rlle.safetensors").write_bytes(model.read_bytes())
    script = (
        f"import sys, {resuming.__name__} as r; r.SAVE_EVERY_SECONDS = 0; "
        "from rlle.cli.main import main; sys.exit(main())"
    )
    with subprocess.Popen([COMMAND[0], "-c", script, *overriding(*command)], stderr=subprocess.DEVNULL) as process:
        while not Path("rlle.safetensors.resume").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(stop)
    assert process.returncode == code
    assert Path("rlle.safetensors").read_bytes() == model.read_bytes()
    assert "Resuming after step" in ok(*command, "--resume").err
    assert Path("rlle.safetensors").read_bytes() == Path("unbroken.safetensors").read_bytes()


@pytest.mark.slow
def test_closing_the_terminal_leaves_a_snapshot(command):
    """The terminal sends SIGHUP, and from then on the progress bar and the messages can't be written."""
    script = (
        "import os, signal, sys; os.login_tty(0); signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        "from rlle.cli.main import main; sys.exit(main())"
    )
    terminal, inside = os.openpty()
    words, shown = [COMMAND[0], "-c", script, *overriding(*command, "--epochs", 2000)], b""
    with subprocess.Popen(words, stdin=inside, stdout=inside, stderr=inside) as process:
        os.close(inside)
        try:
            while not re.search(rb"Finetuning the backbone.* [1-9]\d*/10000", shown):
                assert select.select([terminal], [], [], 120)[0]
                shown += os.read(terminal, 65536)
            assert not Path("rlle.safetensors.resume").exists()
            os.close(terminal)
            assert process.wait(60) == 129
        finally:
            process.kill()
    assert "optimizer.0.exp_avg" in tensors_of("rlle.safetensors.resume")


@pytest.mark.parametrize("flags", [["--head-lr", 1e6, "--mode", "heads"], ["--backbone-lr", 100]])
def test_divergence_stops_with_advice(command, flags):
    result = run(*command, *flags, expect=4)
    assert "diverged" in result.err and "Lower" in result.err
    assert not list(Path().iterdir())


def test_augmentation_reframes_each_image_and_mirrors_only_on_request():
    ramp = torch.linspace(0, 1, 32).expand(200, 3, 32, 32)
    assert augment(ramp, "none") is ramp
    for kind, share in (("crop", 0), ("crop-flip", 0.5)):
        varied = augment(ramp, kind)
        slope = varied[:, 0, 16, 20] - varied[:, 0, 16, 12]
        assert (slope < 0).float().mean().item() == pytest.approx(share, abs=share / 4)
        assert len(slope.unique()) > 150


def test_a_collapse_with_a_finite_loss_is_announced(command):
    assert "lowered the held-out accuracy" in ok(*command, "--backbone-lr", 0.1, "--epochs", 10).err


def test_a_signal_during_an_update_waits_for_its_end(command, monkeypatch):
    step = torch.GradScaler.step
    monkeypatch.setattr(torch.GradScaler, "step", lambda *given: (signal.raise_signal(signal.SIGINT), step(*given)))
    assert "Stopped after step 1" in run(*command, expect=130).err


def test_a_failure_after_the_last_step_loses_none(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rlle.finetuning.pipeline.save_checkpoint", lambda *_: 1 / 0)
        run(*command, expect=4)
    assert "Resuming after step 10" in ok(*command, "--resume").err


@pytest.mark.parametrize(
    ("gpu", "precision"),
    [
        *(pytest.param("cuda", precision, marks=pytest.mark.cuda) for precision in ("auto", "fp16", "fp32")),
        pytest.param("mps", "auto", marks=pytest.mark.mps),
    ],
)
@pytest.mark.slow
def test_gpu_finetuning_is_joint_by_default_and_scores_alike_on_the_cpu(task, gpu, precision):
    result = ok(*task.finetune, "--head-steps", 600, "--head-lr", 0.01, "--precision", precision)
    assert result.json["environment"]["device"] == gpu
    assert result.json["model"]["training"]["settings"]["mode"] == "joint"
    start, end = tensors_of(task.weights), tensors_of("rlle.safetensors")
    assert not torch.equal(start["conv1.0.weight"], end[BACKBONE + "conv1.0.weight"])
    assert torch.equal(start["bn1.running_mean"], end[BACKBONE + "bn1.running_mean"])
    report = json.loads(ok("evaluate", "--data", task.test, "--ood", task.strange).out)
    assert report["in_distribution"]["accuracy"] > 0.9
    assert report["ood"]["strange"]["scores"]["epistemic"]["auroc"] > 0.9
    on_gpu, on_cpu = (ok("score", task.test, "--device", device).rows for device in (gpu, "cpu"))
    assert [row["label"] for row in on_gpu] == [row["label"] for row in on_cpu]


@pytest.mark.cuda
def test_gpu_heads_mode_matches_the_cpu(task, model):
    ok(*task.finetune, "--mode", "heads", "--head-steps", 600, "--head-lr", 0.01, "--precision", "fp32")
    on_gpu, on_cpu = (ok("score", task.test, "--model", path).rows for path in ("rlle.safetensors", model))
    assert [row["confidence"] for row in on_gpu] == pytest.approx([row["confidence"] for row in on_cpu], abs=0.02)


@pytest.mark.cuda
@pytest.mark.slow
def test_gpu_run_resumes_with_its_loss_scale(task, monkeypatch):
    command = [*task.finetune, "--precision", "fp16", "--head-lr", 0.01]
    interrupt_at(monkeypatch, 4)
    run(*command, expect=130)
    resumed = ok(*command, "--resume")
    assert "Resuming after step 4" in resumed.err
    assert resumed.json["calibration"]["accuracy"] > 0.9


@pytest.mark.parametrize("room", [0, 100 * 32 * 32 * 3], ids=["streamed", "repulsion resident"])
def test_where_the_images_stay_changes_nothing(command, monkeypatch, room):
    assert "Loading the images: 213" in ok(*command, "-o", "resident").err
    monkeypatch.setattr(batches, "room_on", lambda _: room)
    assert ("Loading the images: 60" in ok(*command, "-o", "streamed").err) == bool(room)
    assert Path("resident").read_bytes() == Path("streamed").read_bytes()


def test_the_sampling_grid_is_that_of_affine_grid():
    affine = torch.cat([torch.diag_embed(torch.randn(3, 2)), torch.randn(3, 2, 1)], dim=2)
    expected = torch.nn.functional.affine_grid(affine, [3, 3, 5, 7], align_corners=False)
    torch.testing.assert_close(augmentation._grid(affine, 5, 7), expected)


def test_a_compiler_that_fails_costs_only_a_warning(command, monkeypatch):
    ok(*command, "-o", "plain")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda *_: 1 / 0))
    assert "Going on without torch.compile" in ok(*command, "--compile", "always", "-o", "fallen").err
    torch.testing.assert_close(tensors_of("fallen"), tensors_of("plain"), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.real_device("only CUDA knows which operations wait")
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_no_gpu_step_waits_for_the_device(task, monkeypatch, precision):
    step, watched = backbone.BackboneTrainer.step, []

    def strictly(self, number, *batch):
        torch.cuda.set_sync_debug_mode("error" if number else "default")  # The first step sets up the optimiser.
        try:
            return step(self, number, *batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
            watched.append(number)

    monkeypatch.setattr(backbone.BackboneTrainer, "step", strictly)
    ok(*task.finetune, "--epochs", 1, "--precision", precision)
    assert watched == list(range(5))


@pytest.mark.cuda
@pytest.mark.real_device("it compiles Triton kernels")
def test_a_compiled_gpu_run_learns(task):
    result = ok(*task.finetune, "--head-steps", 600, "--head-lr", 0.01, "--compile", "always")
    assert "Going on without" not in result.err and result.json["calibration"]["accuracy"] > 0.9


def test_examples_of_unknowns_have_their_own_kernel_and_weight_in_joint_steps(task, monkeypatch):
    losses = []
    call = Objective.__call__

    def checked(self, heads, logits, targets, *shard, **options):
        loss = call(self, heads, logits, targets, *shard, **options)
        if options.get("kept") is None:
            training, strange, examples = logits.split([32, 16, 16])
            expected = torch.nn.functional.cross_entropy(training.permute(0, 2, 1), targets[:, None].expand(-1, 10))
            expected = expected + self.weight * rlle.repulsion(strange.softmax(2).transpose(0, 1))
            losses.append((loss, expected + 0.03 * rlle.repulsion(examples.softmax(2).transpose(0, 1))))
        return loss

    monkeypatch.setattr(Objective, "__call__", checked)
    ok(
        *task.finetune,
        "--mode",
        "joint",
        "--epochs",
        1,
        "--head-steps",
        2,
        "--unknown",
        task.strange,
        "--exposure-weight",
        0,
    )
    assert len(losses) == 5
    torch.testing.assert_close(*zip(*losses, strict=True))
