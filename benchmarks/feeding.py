"""What it costs to feed a backbone, with one that costs nothing. It needs no GPU, and no download.

    python benchmarks/feeding.py [--images 4000] [--photos FOLDER]

The peer is a DataLoader with two workers and timm's transform. The sides take turns, and the median of three rounds
counts. The JPEGs have 500 by 375 pixels. They are generated, or made from the photos in a folder.

The second row stands for a GPU. Worker processes decode, and the launching process copies each batch once, as it would
into pinned memory. Its CPU time counts from when the workers have started, and includes listing, the rows and their
JSON. Launching kernels is no part of it.
"""

import argparse
import io
import logging
import os
import resource
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import plain
import timm
import torch
from PIL import Image
from plain import timed
from torch.utils.data import DataLoader

import rlle
from rlle.cli.results import row_output
from rlle.data.images.textures import texture
from rlle.data.loading.processes import DecodingProcesses
from rlle.inference.backends import pytorch
from rlle.inference.encoder import Encoded
from rlle.reports.formats import Layout, jsonl_writer
from rlle.runtime.device import Compute
from rlle.runtime.memory import keep_freed_memory

CLASSES, ROUNDS, GPU_BATCH = 8, 3, 128
BACKBONE, FEATURES = "resnet18", 512


def write_jpegs(folder: Path, count: int, seed: int, photos: Path | None = None) -> Path:
    """Crops of a few pictures, so that no two files are the same."""
    rng = np.random.default_rng(seed)
    if photos:
        pictures = [Image.open(path).convert("RGB").resize((640, 640)) for path in sorted(photos.rglob("*.jpg"))[:32]]
    else:
        pictures = [texture(rng, 640) for _ in range(min(count, 32))]
    for number in range(count):
        left, top = rng.integers(140), rng.integers(265)
        (path := folder / str(number % CLASSES) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        pictures[number % len(pictures)].crop((left, top, left + 500, top + 375)).save(path, quality=90)
    return folder


def written_rows(rows: Iterable[rlle.Score]) -> int:
    """Turn the rows into JSON, and count them."""
    write = jsonl_writer(io.StringIO(), Layout([]))
    return len([write(row) for row in rows])


def free_backbone(images: torch.Tensor) -> torch.Tensor:
    return images[:, :2, :16, :16].flatten(1)


def plain_loop(folder: Path) -> float:
    """Return the CPU seconds of the loop and its workers."""

    def cpu_seconds() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started = cpu_seconds()
    with torch.device("meta"):
        network = timm.create_model(BACKBONE)
    transform = plain.transform_of(network)
    for batch, _ in DataLoader(timm.data.ImageDataset(str(folder), transform=transform), 64, num_workers=2):
        free_backbone(batch).argmax(1).tolist()
    return cpu_seconds() - started


def score_to_file(folders: list[Path], model: Path, **options: object) -> Iterable[None]:
    """Yield once for each row that is written, as the command writes it."""
    with row_output(os.devnull, "jsonl", str(model), top_k=False) as write:
        yield from map(write, rlle.score(*folders, model=model, device="cpu", **options))


def our_seconds(folder: Path, model: Path) -> float:
    with patch.object(pytorch, "for_inference", lambda *_: free_backbone):
        return timed(lambda: list(score_to_file([folder], model)))


def launching_seconds(folder: Path, model: Path, count: int) -> float:
    """Return the launching process's CPU seconds for `count` images."""
    staging = np.empty((GPU_BATCH, 224, 224, 3), np.uint8)
    features = torch.rand(GPU_BATCH, FEATURES)
    remote_batches = []
    start = DecodingProcesses.start

    def launch(_: object, pixels: np.ndarray) -> object:
        staging[: len(pixels)] = pixels
        return lambda: Encoded(features[: len(pixels)])

    def counted(self: DecodingProcesses, items: list) -> object:
        remote = start(self, items)
        remote_batches.extend([True] * bool(remote))
        return remote

    with (
        patch.object(Compute, "processes", 1),
        patch.object(pytorch.TorchBackend, "launch", launch),
        patch.object(DecodingProcesses, "start", counted),
        patch("rlle.inference.extractor.stream_count", lambda _: 1),
    ):
        rows = score_to_file([folder] * 100, model, batch_size=GPU_BATCH)
        while len(remote_batches) < 8:
            next(rows)
        started = time.process_time()
        assert len(list(islice(rows, count))) == count
        seconds = time.process_time() - started
        rows.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--photos", type=Path)
    arguments = parser.parse_args()
    count = arguments.images
    keep_freed_memory()  # As the command does.
    logging.getLogger("rlle").setLevel(logging.ERROR)
    with TemporaryDirectory() as name:
        work = Path(name)
        os.environ["RLLE_CACHE"] = str(work / "cache")
        folder = write_jpegs(work / "inbox", count, 0, arguments.photos)
        model, weights = work / "model.safetensors", work / "weights.pth"
        torch.save(timm.create_model(BACKBONE).state_dict(), weights)
        train = write_jpegs(work / "train", 600, 1, arguments.photos)
        rlle.finetune(backbone=f"timm:{BACKBONE}", weights=weights, data=train, device="cpu", output=model)

        def one_round() -> tuple[float, ...]:
            return *plain.apart(plain_loop, folder), our_seconds(folder, model), launching_seconds(folder, model, count)

        peer, peer_cpu, ours, launching = map(median, zip(*(one_round() for _ in range(ROUNDS)), strict=True))
    print("| Work | rlle | The plain loop | Ratio |\n|---|---|---|---|")
    print(f"| `score`, images a second | {count / ours:.0f} | {count / peer:.0f} | {peer / ours:.2f} |")
    each = f"{1e6 * launching / count:.0f} µs in the launching process | {1e6 * peer_cpu / count:.0f} µs in all"
    print(f"| CPU time for an image, with worker processes | {each} | 1/{peer_cpu / launching:.0f} |")


if __name__ == "__main__":
    main()
