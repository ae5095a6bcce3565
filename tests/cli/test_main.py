import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from helpers import ok, run, write_classes

import rlle
from rlle.cli.main import app
from rlle.inference.backends.pytorch import TorchBackend

COMMANDS = typer.main.get_command(app).commands


def test_help_and_info_do_not_import_torch(model):
    calls = [["--help"], [], ["--version"], ["info", str(model)], *([name, "--help"] for name in COMMANDS)]
    script = (
        "import sys; from rlle.cli.main import main\n"
        f"assert not any([main(words) for words in {calls}]); assert 'torch' not in sys.modules"
    )
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert f"rlle {rlle.__version__}" in output and "3: blue, green, red" in output


FINETUNE = "finetune --backbone resnet18"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{FINETUNE} --data twoo", "'twoo' is no file, folder or built-in source. Did you mean two?"),
        (f"{FINETUNE} --data empty", "No images in empty"),
        (f"{FINETUNE} --data two --val nowhere", "'nowhere' is no file"),
        (f"{FINETUNE} --data two --repulsion texturs", "Did you mean textures?"),
        (f"{FINETUNE} --data two --repulsion patches:1", "tiles per side"),
        (f"{FINETUNE} --data digits:tst", "Did you mean test?"),
        (f"{FINETUNE} --data two --weights nowhere.pt", "Can't read the weights nowhere.pt"),
        (f"{FINETUNE} --data two --weights notes.md", "notes.md"),
        (f"{FINETUNE} --data two -o notes.md/model", "Can't write notes.md/model"),
        (f"{FINETUNE} --data two --report empty", "it is a folder"),
        (f"{FINETUNE} --data two -o same --report same", "already uses that file"),
        (f"{FINETUNE} --model m", "no checkpoint at m"),
        (f"{FINETUNE} --heads 0", "--heads can't be 0"),
        (f"{FINETUNE} --head-lr nan", "--head-lr can't be nan"),
        (f"{FINETUNE} --std 1,2", "three for red, green and blue"),
        (f"{FINETUNE} --method best", "'best'"),
        (f"{FINETUNE} --epocs 3", "--epochs"),
        (f"{FINETUNE} --device tpu", "--device can't be 'tpu'"),
        (f"{FINETUNE} --device cuda", "not available"),
        ("finetune --data two --weights w.pt", "goes with --backbone"),
        ("finetune --data two --backbone resnet81", "Did you mean resnet18"),
        ("attach --backbone vit_b16", "vit_b_16"),
        ("attach --backbone resnet18.a1_in1", "Did you mean resnet18.a1_in1k"),
        ("attach --backbone torchvision:resnet", "Did you mean"),
        ("attach --backbone timm/resnet18.a1_in1k", "Did you mean resnet18.a1_in1k?"),
        ("attach --backbone facebook/dinov2-small", "Did you mean hf:facebook/dinov2-small?"),
        ("attach --backbone tim:resnet18", "Did you mean timm?"),
        ("attach --backbone local-dir:empty", "has no config.json"),
        ("attach", "--backbone"),
        ("score two", "no checkpoint at rlle.safetensors"),
        ("score two --model notes.md", "not an rlle checkpoint"),
        ("score two --false-alarm 5", "--false-alarm can't be 5.0"),
        ("score *.jpg", "No file matches *.jpg"),
        ("score two -o rlle.safetensors", "already uses that file"),
        ("evaluate --data two --ood near=nowhere", "'nowhere' is no file"),
        ("demo -o two", "holds other files"),
        ("scor", "score"),
    ],
)
def test_bad_input_gets_one_message_and_exit_2_before_any_work(command, message, no_work):
    write_classes(Path("two"), {"red": 2, "blue": 2}, 0)
    write_classes(Path("one"), {"red": 2}, 0)
    Path("empty").mkdir()
    Path("notes.md").write_text("Some notes.")
    before = sorted(Path().rglob("*"))
    result = run(*command.split())
    assert message in result.error
    assert [line for line in result.err.splitlines() if not line.startswith("note: ")] == [result.error]
    assert sorted(Path().rglob("*")) == before


def test_bad_class_lists_and_plain_weights_are_explained(task):
    for text, message in (("a\nb", "lists 2 classes"), ("a\nb\na", "more than once")):
        Path("classes.txt").write_text(text)
        assert message in run("attach", *task.backbone, "--classes", "classes.txt").error
    assert "--weights" in run("info", task.weights).error


def test_an_empty_pipe_is_refused(model):
    assert "No paths arrived" in run("score", "-", "--model", model, "--format", "csv").error


@pytest.mark.parametrize(
    ("failure", "message"),
    [(torch.OutOfMemoryError("CUDA out of memory. Tried"), "Lower --batch-size"), (KeyError("x"), "--debug shows")],
)
def test_other_failures_exit_4_with_a_traceback_only_on_request(task, model, monkeypatch, failure, message):
    def fail(*_):
        raise failure

    monkeypatch.setattr(TorchBackend, "launch", fail)
    plain = run("score", task.test, "--model", model, expect=4).err
    assert message in plain and "Traceback" not in plain
    assert "Traceback" in run("score", task.test, "--model", model, "--debug", expect=4).err


def test_progress_off_a_terminal_is_plain_lines_with_the_time_left(task, monkeypatch):
    monkeypatch.setattr("rlle.cli.terminal._SECONDS_BETWEEN_LINES", 0)
    errors = ok(*task.finetune).err
    assert "Fitting the heads: 149 of 150 steps, 0:00:00 left" in errors and "\x1b" not in errors
