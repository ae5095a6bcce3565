"""What each hand-written speed-up gains alone, on a default path. One that gains under 10% should go.

    python benchmarks/shortcuts.py DATA

Each ratio is the median over rounds in which the two sides take turns.
"""

import argparse
import logging
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from plain import timed
from torch.nn.functional import linear, scaled_dot_product_attention

import rlle
from rlle.finetuning.training import tabular
from rlle.finetuning.training.objective import Objective
from rlle.finetuning.training.schedule import Schedule
from rlle.inference.cpu import packing
from rlle.runtime.memory import keep_freed_memory

BACKBONES = {"resnet18.a1_in1k": 48, "dinov2-small": 16}
ROUNDS, PROCESS_ROUNDS = 9, 5


def public_linear(example, weight, bias=None):
    return lambda inputs: linear(inputs, weight, bias)


def public_convolution(example, weight, bias, padding, stride, dilation, groups):
    weight = weight.contiguous(memory_format=torch.channels_last)
    return lambda inputs: torch.conv2d(inputs, weight, bias, stride, padding, dilation, groups)


# Each speed-up, with a backbone and a precision that use it, and what to put in its place.
WITHOUT = {
    "Packed convolutions": ("resnet18.a1_in1k", "auto", packing, "_pack_direct", public_convolution),
    "Packed convolutions in float32": ("resnet18.a1_in1k", "fp32", packing, "_pack_direct", public_convolution),
    "Packed linear layers": ("dinov2-small", "auto", packing, "_pack_linear", public_linear),
    "Packed linear layers in float32": ("dinov2-small", "fp32", packing, "_pack_linear", public_linear),
    "Attention by image": ("dinov2-small", "auto", packing, "attention", scaled_dot_product_attention),
}
WITHOUT_IN_COMMAND = {
    "No garbage collection at the exit": "gc.freeze = lambda: None",
}


def gain(with_it: Callable[[], object], without: Callable[[], object], rounds: int) -> str:
    ratios = [timed(without) / timed(with_it) for _ in range(rounds)]
    low, _, high = quantiles(ratios)
    return f"{median(ratios):.2f} ({low:.2f} to {high:.2f})"


def scoring(
    model: Path, precision: str, images: list[Path], patched: Callable[[], AbstractContextManager[object]]
) -> Callable[[], object]:
    with patched():
        scorer = rlle.Scorer(model, device="cpu", precision=precision)

    def score() -> None:
        with patched():
            scorer.score(images)

    score()  # Kernels are chosen in the first full batch.
    return score


def fit_heads() -> None:
    """Fifty steps like those of `finetune` for 100 classes, five folds and batches of 128."""
    features, labels, folds = torch.randn(1000, 384), torch.randint(100, (800,)), torch.randint(5, (1000,))
    trainer = tabular.TabularTrainer(Schedule(800, [200], 128, 50, 0), 0.001, 0.01)
    tabular.fit_heads(rlle.Heads(384, 100), features, labels, Objective("fs-rlle", 0.01), trainer, folds)


def command(model: Path, images: list[Path], prelude: str = "") -> Callable[[], object]:
    script = f"import gc; {prelude}\nfrom rlle.cli.main import process; process()"
    words = [sys.executable, "-c", script, "score", *images, "--model", model, "--device", "cpu"]
    return lambda: subprocess.run(words, check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    images = sorted(data.glob("clothing/train/*/*.jpg"))
    logging.getLogger("rlle").setLevel(logging.ERROR)
    keep_freed_memory()
    print("| Speed-up | Work | Gain (quartiles) |\n|---|---|---|")
    with TemporaryDirectory() as work:
        models = {name: Path(work, name) for name in BACKBONES}
        for name, model in models.items():
            rlle.finetune(backbone=name, data=data / "clothing/unseen", mode="heads", output=model)
        for part, (name, precision, *replacement) in WITHOUT.items():
            sides = nullcontext, partial(patch.object, *replacement)
            found = gain(*(scoring(models[name], precision, images[: BACKBONES[name]], side) for side in sides), ROUNDS)
            print(f"| {part} | {name}, `--precision {precision}` | {found} |", flush=True)
        without = patch.object(tabular, "_logits", lambda heads, features: heads(features))(fit_heads)
        print(f"| oneDNN's product in training | heads of 100 classes | {gain(fit_heads, without, ROUNDS)} |")
        model, one = models["resnet18.a1_in1k"], images[:1]
        for part, prelude in WITHOUT_IN_COMMAND.items():
            found = gain(command(model, one), command(model, one, prelude), PROCESS_ROUNDS)
            print(f"| {part} | one image, whole process | {found} |")


if __name__ == "__main__":
    main()
