"""Time `score` against timm's plain float32 loop, on one folder in one run.

    python benchmarks/score_speed.py FOLDER [--backbone resnet18.a1_in1k] [--rounds 3]

Both sides start from a saved model and end with a label for each image, so loading and decoding count and
importing does not. They take turns, and each side's best round counts.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from torch.utils.data import DataLoader

import rlle
from rlle.config import RuntimeSettings
from rlle.runtime.device import choose_compute


def timm_loop(backbone: str, weights: Path, folder: Path, device: torch.device) -> dict[str, int]:
    network = timm.create_model(backbone, checkpoint_path=weights).eval().to(device)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    images = timm.data.ImageDataset(str(folder), transform=transform)
    labels = []
    with torch.no_grad():
        for batch, _ in DataLoader(images, batch_size=64, num_workers=2):
            labels += network(batch.to(device)).softmax(1).argmax(1).tolist()
    return dict(zip(images.filenames(absolute=True), labels, strict=True))


def rlle_score(model: Path, folder: Path) -> dict[str, int]:
    index = {name: position for position, name in enumerate(rlle.info(model)["classes"])}
    return {row.path: index[str(row.label)] for row in rlle.score(folder, model=model)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    compute = choose_compute(RuntimeSettings())
    with TemporaryDirectory() as work:
        model, weights = Path(work) / "model.safetensors", Path(work) / "weights.pth"
        rlle.attach(arguments.backbone, output=model)
        torch.save(timm.create_model(arguments.backbone, pretrained=True).state_dict(), weights)
        sides: dict[str, Callable[[], dict[str, int]]] = {
            "timm": lambda: timm_loop(arguments.backbone, weights, arguments.folder, compute.device),
            "rlle": lambda: rlle_score(model, arguments.folder),
        }
        rates, labels = dict.fromkeys(sides, 0.0), {}
        for _ in range(arguments.rounds):
            for name, side in sides.items():
                started = time.perf_counter()
                labels[name] = side()
                rates[name] = max(rates[name], len(labels[name]) / (time.perf_counter() - started))
    same = sum(labels["rlle"][path] == label for path, label in labels["timm"].items()) / len(labels["timm"])
    print(f"{arguments.backbone}, {len(labels['timm'])} images, {compute.device}, rlle in {compute.precision}")
    print(f"timm {rates['timm']:.1f} images/s, rlle {rates['rlle']:.1f}: {rates['rlle'] / rates['timm']:.2f} times")
    print(f"Same label for {same:.1%} of the images")


if __name__ == "__main__":
    main()
