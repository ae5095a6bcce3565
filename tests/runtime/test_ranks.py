"""Two CPU processes under torchrun, on loopback. One launch runs every command, since starting takes the longest."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ok, overriding, run, tensors_of

import rlle
from rlle.core.heads import Heads
from rlle.core.repulsion import squared_distances
from rlle.finetuning.training.objective import BatchShard, BranchObjective, Objective

RUNNER = """
import contextlib, json, os, sys
from rlle.cli.main import main
from rlle.inference.backends.pytorch import TorchBackend
from rlle.runtime.ranks import joined

seen, run = [], TorchBackend.launch
TorchBackend.launch = lambda self, pixels: seen.append(int(pixels.any(axis=(1, 2, 3)).sum())) or run(self, pixels)
results = {}
with joined():
    for name, words in json.loads(sys.argv[1]).items():
        seen.clear()
        os.environ["RLLE_CACHE"] = f"cache-{name}-{os.environ['RANK']}"
        code = main([word.replace("{rank}", os.environ["RANK"]) for word in words])
        results[name] = {"code": code, "images": sum(seen)}
json.dump(results, open(f"rank-{os.environ['RANK']}.json", "w"))
"""
FP32 = ["--device", "cpu", "--precision", "fp32"]


def torchrun(*words, folder="."):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command = [*launcher, "--master-addr", "127.0.0.1", "--master-port", port, *words]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | loopback, capture_output=True, text=True, timeout=300
    )


@pytest.fixture(scope="module")
def commands(task, model, tmp_path_factory):
    inbox = shutil.copytree(task.test, tmp_path_factory.mktemp("inbox") / "images")
    (inbox / "green" / "broken.png").write_bytes(b"junk")
    # 153 training images and 76 repulsion images: one step, and an uneven split of both.
    one_step = ["--mode", "joint", "--epochs", 1, "--batch-size", 153, "--backbone-lr", 1e-3, "--repulsion-weight", 1]
    from_scratch = ["--mode", "scratch", "--backbone", "mlp", "--image-size", 8, "--epochs", 1, "--method", "map"]
    reading = ["--model", model, *FP32]
    every = {
        "step": [*task.finetune, *one_step, *FP32, "-o", "step.safetensors"],
        "branch": [*task.finetune, "--unlabelled", *one_step, "--mode", "branch", *FP32, "-o", "branch.safetensors"],
        "heads": [*task.finetune, *FP32, "-o", "heads.safetensors"],
        "scratch": ["finetune", *from_scratch, "--data", inbox, *FP32, "-o", "scratch.safetensors"],
        "score": ["score", inbox, *reading, "--batch-size", 5, "-o", "rows.jsonl"],
        "few": ["score", inbox / "red" / "000.png", *reading, "-o", "one.jsonl"],
        "evaluate": ["evaluate", "--data", inbox, "--ood", task.strange, *reading, "-o", "report.json"],
        "drift": ["drift", task.strange, *reading, "--batch-size", 5, "-o", "drift.json"],
        "unlike": ["score", "unlike-{rank}", *reading, "-o", "never.jsonl"],
        "stdin": ["score", "-", *reading],
    }
    return {name: overriding(*words) for name, words in every.items()}


@pytest.fixture(scope="module")
def together(commands, task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for rank in range(2):
        shutil.copytree(task.strange, folder / f"unlike-{rank}")
    (folder / "runner.py").write_text(RUNNER)
    finished = torchrun("runner.py", json.dumps(commands), folder=folder)
    assert finished.returncode == 0, finished.stderr
    return folder


def outcome(folder, name, key):
    return [json.loads((folder / f"rank-{rank}.json").read_text())[name][key] for rank in range(2)]


@pytest.mark.slow
def test_one_step_equals_the_single_process_step(commands, together):
    ok(*commands["step"])
    ok(*commands["heads"])
    start, alone, both = map(tensors_of, ("heads.safetensors", "step.safetensors", together / "step.safetensors"))
    for part in ("backbone", "heads"):
        expected, actual = (
            torch.cat([(end[name] - start[name]).flatten().float() for name in start if f"0.{part}." in name])
            for end in (alone, both)
        )
        assert (expected.abs() > 9e-4).float().mean() > 0.1
        assert (actual - expected).norm() < 0.01 * expected.norm()
    assert not list(together.glob("*.resume*")) and not list(together.glob("*.bak"))


@pytest.mark.slow
def test_one_step_of_a_branch_equals_the_single_process_step(commands, together):
    ok(*commands["branch"])
    alone, both = map(tensors_of, ("branch.safetensors", together / "branch.safetensors"))
    expected, actual = (
        torch.cat([(end[name] - end[name.replace("copied.", "")]).flatten() for name in alone if "copied" in name])
        for end in (alone, both)
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
def test_from_scratch_the_ranks_leave_out_the_same_file(commands, together):
    run(*commands["scratch"], expect=3)
    alone, both = (rlle.info(path)["training"] for path in ("scratch.safetensors", together / "scratch.safetensors"))
    assert both == alone and outcome(together, "scratch", "code") == [3, 0]


@pytest.mark.parametrize("method", ["fs-rlle", "rlle", "lle", "exposed", "branch"])
@pytest.mark.parametrize("strange", [5, 1])
def test_the_mean_of_the_ranks_gradients_is_the_whole_batchs(method, strange):
    """Adam's first step shows only the gradient's signs, so its size is checked here."""

    exposed = {
        "exposed": Objective("fs-rlle", 0.7, exposure=0.5),
        "branch": BranchObjective("fs-rlle", 0.7, exposure=0.5),
    }
    heads, objective = Heads(6, 3, 4).double(), exposed.get(method) or Objective(method, 0.7)
    features, labels = torch.randn(7 + strange, 6).double(), torch.randint(3, (7,))
    repelled = heads(features[7:])[:, 1:] if method == "branch" else heads(features[7:])  # The first is the network's.
    whole = squared_distances(repelled.softmax(2).transpose(0, 1).flatten(1)).detach()

    class Three:
        count = 3

        def all_reduce(self, own):
            return whole + own - own.detach()

    shard = BatchShard(Three(), 7, unlabelled=strange)
    losses = [objective(heads, heads(features[rank::3]), labels[rank::3], shard) for rank in range(3)]
    gradients = (
        torch.autograd.grad(loss, heads.weight) for loss in (sum(losses) / 3, objective(heads, heads(features), labels))
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_score_splits_the_images_and_keeps_their_order(commands, together):
    for name, file, code in (("score", "rows.jsonl", 3), ("few", "one.jsonl", 0)):
        run(*commands[name], expect=code)
        alone, both = ([json.loads(line) for line in path.open()] for path in (Path(file), together / file))
        assert [row["path"] for row in both] == [row["path"] for row in alone]
        assert [row["novelty"] for row in both] == pytest.approx([row["novelty"] for row in alone], abs=1e-3)
        assert outcome(together, name, "code") == [code, 0]
    assert outcome(together, "score", "images") == [19, 17]
    assert outcome(together, "few", "images") == [1, 0]


@pytest.mark.slow
def test_evaluate_and_drift_lose_and_double_nothing(commands, together):

    run(*commands["evaluate"], expect=3)
    alone, both = (json.loads(path.read_text()) for path in (Path("report.json"), together / "report.json"))
    assert both["unreadable"] == alone["unreadable"] != []
    assert both["in_distribution"]["n"] == 36
    assert both["in_distribution"]["nll"] == pytest.approx(alone["in_distribution"]["nll"], rel=1e-3)
    assert outcome(together, "evaluate", "images") == [28, 28]
    assert json.loads((together / "drift.json").read_text())["n"] == 20
    assert outcome(together, "drift", "code") == [1, 0]


@pytest.mark.slow
def test_ranks_that_see_different_images_or_share_a_pipe_are_refused(together):
    assert outcome(together, "unlike", "code") == outcome(together, "stdin", "code") == [2, 2]
    assert not (together / "never.jsonl").exists()


@pytest.mark.slow
def test_as_a_module_only_the_first_rank_prints(task, model):
    finished = torchrun("-m", "rlle", "score", task.test, "--model", model, "--batch-size", 4, *FP32)
    assert finished.returncode == 0, finished.stderr
    assert [json.loads(line)["path"] for line in finished.stdout.splitlines()] == [
        row["path"] for row in ok("score", task.test, "--model", model).rows
    ]
