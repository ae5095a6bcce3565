"""Run the CUDA tests. Then time ViT-B/16: joint epochs and `score`, and where the time goes in each.

    python benchmarks/gpu.py [--images N] [--no-tests]
    python benchmarks/gpu.py --device cpu --backbone test_vit --images 64 --no-tests    # Only tries this script out.

The peers are plain autocast loops, and the limit is the bare backbone on a batch that is already on the device. A
slower GPU gets fewer images, so that the whole should take under 8 minutes. It downloads nothing: the weights are
random and the JPEGs are generated, which changes no timing. Each side first runs on a few images, so that neither pays
for loading kernels.
"""

import argparse
import logging
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import plain
import timm
import torch
from feeding import write_jpegs, written_rows
from plain import timed
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler
from torchvision.datasets import ImageFolder

import rlle
from rlle.data.loading.batches import Batch
from rlle.data.opening import open_source
from rlle.inference.extractor import EncodedBatch
from rlle.runtime.device import choose_compute, to_device
from rlle.runtime.events import listening
from rlle.runtime.memory import keep_freed_memory
from rlle.settings import RuntimeSettings

LABELLED, STRANGE, EPOCHS = 32, 16, 4
SCORING_BATCH, COPIES = 128, 4
# The script runs these epochs three times, and the plain loop's are a few times slower than the bare ones.
MOST_IMAGES, BARE_EPOCHS_SECONDS = 4096, 15


def half_precision(device: str) -> torch.dtype:
    return plain.half_precision() if device == "cuda" else torch.bfloat16


def bare_seconds(name: str, device: str) -> tuple[float, float]:
    """Return the seconds of a training step and of scoring one image, with no data to load and no heads."""
    network = timm.create_model(name, num_classes=0).to(device, memory_format=torch.channels_last)
    images = torch.randn(SCORING_BATCH, *network.pretrained_cfg["input_size"], device=device)
    images, dtype = images.contiguous(memory_format=torch.channels_last), half_precision(device)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5, fused=True)

    def step() -> None:
        with torch.autocast(device, dtype):
            features = network(images[: LABELLED + STRANGE])
        features.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def mean_seconds(work: Callable[[], object], rounds: int = 20 if device == "cuda" else 1) -> float:
        _, seconds = (timed(lambda: [work() for _ in range(rounds)]) for _ in range(2))
        return seconds / rounds

    training = mean_seconds(step)
    network.eval().to(dtype)
    images = images.to(dtype)
    with torch.inference_mode():
        return training, mean_seconds(lambda: network(images)) / SCORING_BATCH


def plain_epochs(name: str, weights: Path, train: Path, strange: Path, device: str, workers: int) -> float:
    """Return the seconds for as many steps as rlle takes, of as many images, augmented in the loader's workers."""
    network = timm.create_model(name, checkpoint_path=weights).to(device).train()
    transform = plain.transform_of(network, training=True)
    labelled = ImageFolder(train, transform)
    images = ConcatDataset([labelled, ImageFolder(strange, transform)])
    order = RandomSampler(images, num_samples=-(len(labelled) // -LABELLED) * (LABELLED + STRANGE))
    loader = DataLoader(images, LABELLED + STRANGE, sampler=order, num_workers=workers, pin_memory=device == "cuda")
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5)
    dtype = half_precision(device)
    scaler = torch.GradScaler(device, enabled=dtype == torch.float16)

    def epochs() -> None:
        for batch, labels in chain.from_iterable([loader] * EPOCHS):
            optimizer.zero_grad()
            with torch.autocast(device, dtype):
                loss = torch.nn.functional.cross_entropy(network(batch.to(device)), labels.to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return timed(epochs)


def finetune_phases(**options: object) -> dict[str, float]:
    """Run `finetune`, and return the seconds under each title that its progress shows, and those of the rest."""
    seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def stopwatch(title: str, *_: object) -> Iterator[object]:
        started = time.perf_counter()
        yield lambda _: None
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds[title] += time.perf_counter() - started

    with listening(stopwatch):
        whole = timed(lambda: rlle.finetune(**options))
    seconds["The rest: listing, loading the weights, calibrating, saving"] = whole - sum(seconds.values())
    return seconds


def print_phases(device: str, **options: object) -> None:
    start = f"import rlle, timm, torch; rlle.finetune; torch.zeros(1, device='{device}')"
    phases = {"Starting a process": timed(lambda: subprocess.run([sys.executable, "-c", start], check=True))}
    phases |= finetune_phases(device=device, **options)
    whole = sum(phases.values())
    print("\n| `finetune --mode joint`, generated repulsion, empty cache | Seconds | Share |\n|---|---|---|")
    for title, seconds in (phases | {"The whole": whole}).items():
        print(f"| {title} | {seconds:.1f} | {seconds / whole:.0%} |")


def print_stages(model: Path, folder: Path, device: str) -> None:
    """Time each stage of `score` alone. In a real run all but the first overlap."""
    seconds = {"Loading the model": timed(lambda: rlle.Scorer(model, device=device))}
    scorer = rlle.Scorer(model, device=device)
    loader, backend, items = scorer.extractor.loader, scorer.extractor.backend, []
    seconds["Listing the files"] = timed(lambda: items.extend(open_source(folder)))

    def decode(processes: int) -> float:
        return timed(lambda: all(replace(loader, processes=processes).batches(items, SCORING_BATCH)))

    seconds["Decoding, on threads alone"] = decode(0)
    if loader.processes:
        seconds[f"Decoding, with {loader.processes} processes and their start"] = decode(loader.processes)
    batch: Batch = next(loader.batches(items[:SCORING_BATCH], SCORING_BATCH))
    rounds = round(len(items) / len(batch.paths))

    def repeated(work: Callable[[], object]) -> float:
        work()
        return timed(lambda: all(work() is not None for _ in range(rounds)))

    encoded = backend.launch(batch.pixels)()
    ready = EncodedBatch(batch.paths, batch.errors, batch.sizes, encoded)
    copying = repeated(lambda: to_device(torch.from_numpy(batch.pixels), scorer.compute.device))
    heads = repeated(lambda: scorer.checkpoint.predict(encoded.features))
    seconds["Copying to the device"] = copying
    seconds["The backbone, with that copy"] = repeated(lambda: backend.launch(batch.pixels))
    seconds["The heads and the novelty"] = heads
    seconds["The rows and their JSON"] = repeated(lambda: written_rows(scorer._judge(ready)[0])) - heads
    print(f"\n| `score`, {len(items):,} JPEGs, each stage alone | Seconds |\n|---|---|")
    for title, spent in seconds.items():
        print(f"| {title} | {spent:.2f} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, help=f"up to {MOST_IMAGES} by default")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--backbone", default="vit_base_patch16_224")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries this script out")
    arguments = parser.parse_args()
    name, device = arguments.backbone, arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("This needs a CUDA device.")
    os.environ["RLLE_DOWNLOAD"] = "none"
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "cuda and not hub"]
    code = 0 if arguments.no_tests else subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode
    logging.getLogger("rlle").setLevel(logging.ERROR)
    workers = choose_compute(RuntimeSettings(device=device)).workers
    keep_freed_memory()  # As the command does.
    bare_step, bare_image = bare_seconds(name, device)
    count = arguments.images or min(MOST_IMAGES, LABELLED * max(2, int(BARE_EPOCHS_SECONDS / EPOCHS / bare_step)))

    with TemporaryDirectory() as folder:
        work = Path(folder)
        os.environ["RLLE_CACHE"], weights, model = str(work / "cache"), work / "weights.pth", work / "model"
        torch.save(timm.create_model(name, num_classes=1000).state_dict(), weights)
        few, strange = write_jpegs(work / "few", 2 * LABELLED, 0), write_jpegs(work / "strange", max(16, count // 8), 1)
        train, inbox = write_jpegs(work / "train", count, 2), work / "inbox"
        for copy in range(COPIES):
            shutil.copytree(train, inbox / str(copy))
        val = write_jpegs(work / "val", 24, 3)

        joint = {"backbone": f"timm:{name}", "weights": weights, "mode": "joint", "epochs": EPOCHS, "output": model}

        def our_epochs(images: Path) -> float:
            """Decoding, the steps and the snapshots count."""
            phases = finetune_phases(**joint, data=images, val=val, repulsion=strange, head_steps=100, device=device)
            return phases["Loading the images"] + phases["Finetuning the backbone"]

        def our_scoring(images: Path) -> float:
            return timed(lambda: written_rows(rlle.score(images, model=model, device=device)))

        def plain_scoring(images: Path) -> float:
            options = {"device": device, "batch_size": SCORING_BATCH, "workers": workers}
            return timed(lambda: plain.timm_loop(name, weights, images, **options))

        sides = {
            f"{EPOCHS} joint epochs of {count:,} images": (
                train,
                our_epochs,
                lambda images: plain_epochs(name, weights, images, strange, device, workers),
                bare_step * EPOCHS * -(count // -LABELLED),
                1.5,
            ),
            f"`score`, {COPIES * count:,} JPEGs": (inbox, our_scoring, plain_scoring, bare_image * COPIES * count, 2),
        }
        hardware = torch.cuda.get_device_name() if device == "cuda" else "cpu"
        print(f"{name}, {hardware}, {workers} workers, torch {torch.__version__}\n")
        print("| Work | rlle, seconds | Bare backbone | Plain autocast loop | Ratio | Target |\n" + "|---" * 6 + "|")
        for title, (images, ours, theirs, bare, target) in sides.items():
            ours(few), theirs(few)
            seconds, peer = ours(images), theirs(images)
            verdict = f"≥ {target}{'' if peer / seconds >= target else ', **missed**'}"
            print(
                f"| {title} | {seconds:.1f} | {bare:.1f} | {peer:.1f} | {peer / seconds:.2f} | {verdict} |", flush=True
            )
        print_stages(model, inbox, device)
        os.environ["RLLE_CACHE"] = str(work / "empty-cache")
        print_phases(device, **joint, data=train, repulsion="generated")
    return code


if __name__ == "__main__":
    sys.exit(main())
