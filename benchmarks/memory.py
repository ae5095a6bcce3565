"""Measure how peak memory and time grow with the number of images (Linux).

    python benchmarks/memory.py

The backbone is tiny, so that whatever grows with the images is not hidden behind it.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

RLLE, SIDE = ("-m", "rlle"), 128
SCORED, TRAINED = (5_000, 50_000), (2_000, 20_000)
MAKE_WEIGHTS = "import timm, torch; torch.save(timm.create_model('test_resnet').state_dict(), 'weights.pt')"
LAPLACE = """
import torch
from rlle.core.baselines import Reference, fit_baseline
weight, bias = torch.randn(1000, 2048).double() / 50, torch.zeros(1000).double()
reference = Reference(weight, bias, torch.randn(10_000, 2048), torch.randint(1000, (10_000,)))
assert fit_baseline("laplace", reference)(torch.randn(2000, 2048)).isfinite().all()
"""


def write_images(work: Path) -> None:
    """Write different JPEGs in two classes. The folder `N` links to the first N of them."""
    rng = np.random.default_rng(0)
    counts = sorted({*SCORED, *TRAINED})
    for folder in (work / str(count) / name for count in counts for name in "ab"):
        folder.mkdir(parents=True)
    for number in range(counts[-1]):
        first, *others = (work / f"{count}/{'ab'[number % 2]}/{number}.jpg" for count in counts if number < count)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)).resize((SIDE, SIDE)).save(first)
        for other in others:
            other.hardlink_to(first)


def measure(work: Path, *words: str) -> tuple[float, float]:
    """Run Python with an empty cache, and return its peak resident MiB and its seconds."""
    started = time.perf_counter()
    with TemporaryDirectory() as cache:
        process = subprocess.Popen(
            [sys.executable, *words],
            cwd=work,
            env=os.environ | {"RLLE_CACHE": cache},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"python {' '.join(words)} failed")
    return usage.ru_maxrss / 1024, time.perf_counter() - started


def report(title: str, counts: tuple[int, int], results: list[tuple[float, float]]) -> None:
    (small_memory, small_time), (memory, seconds) = results
    growth = memory / small_memory, seconds / small_time
    print(
        f"| {title} | {counts[0]:,} → {counts[1]:,} | {small_memory:.0f} → {memory:.0f} MiB "
        f"({growth[0]:.2f} times) | {small_time:.0f} → {seconds:.0f} s ({growth[1]:.1f} times) |",
        flush=True,
    )


def main() -> None:
    with TemporaryDirectory() as folder:
        work = Path(folder)
        write_images(work)
        subprocess.run([sys.executable, "-c", MAKE_WEIGHTS], cwd=work, check=True)
        finetune = ["finetune", "--backbone=timm:test_resnet", "--weights=weights.pt", f"--image-size={SIDE}"]
        print("| Command | Images | Peak memory | Time |\n|---|---|---|---|")
        for mode in ("heads", "joint"):
            results = [measure(work, *RLLE, *finetune, f"--data={n}", f"--mode={mode}", "--epochs=1") for n in TRAINED]
            report(f"`finetune --mode {mode}`", TRAINED, results)
        report("`score`", SCORED, [measure(work, *RLLE, "score", str(count)) for count in SCORED])
        memory, seconds = measure(work, "-c", LAPLACE)
        print(f"| `laplace`, 1,000 classes, 2,048 features | 10,000 | {memory:.0f} MiB | {seconds:.0f} s |")
    print(f"Decoded, the added training images would take {(TRAINED[1] - TRAINED[0]) * SIDE**2 * 3 / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
