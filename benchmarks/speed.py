"""The CPU table of docs/results.md: each of rlle's speeds as a ratio to its peer, in one run.

    pip install '.[openvino,serve,transformers]'
    python benchmarks/speed.py DATA [--only PART...] [--share 0.1]

It takes about twenty minutes on two cores, most of it in the peers. Where rlle's side is short, it runs before and
after its peer, and the mean counts. The plain loops run in processes of their own, since the command tunes the
allocator. Loading models and decoding count, and importing does not.
"""

import argparse
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import plain
import serving
import timm
import torch
from plain import timed

import rlle
from rlle.data.opening import open_source
from rlle.runtime.device import choose_compute
from rlle.runtime.memory import keep_freed_memory
from rlle.settings import DEFAULT_BACKBONE, RuntimeSettings

RESNET_18, DINOV2 = "resnet18.a1_in1k", "facebook/dinov2-small"
JPEGS = 2000
COMPUTE = choose_compute(RuntimeSettings(device="cpu"))
HAS_BF16 = COMPUTE.precision == "bf16"


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    peer: str
    ratio: float

    def __str__(self) -> str:
        return f"| {self.work} | {self.ours} | {self.peer} | {self.ratio:.2f} |"


class Bench:
    def __init__(self, data: Path, work: Path, share: float) -> None:
        self.data, self.work, self.share = data, work, share

    def jpegs(self, count: int) -> tuple[Path, int]:
        count, found = max(8, round(count * self.share)), sorted(self.data.glob("[cg]*/t*/*/*.jpg"))
        folder = self.work / f"jpegs-{count}"
        if not folder.exists():
            folder.mkdir()
            for number in range(count):
                shutil.copy(found[number * len(found) // count], folder / f"{number:05}.jpg")
        return folder, count

    def models(self, name: str) -> tuple[Path, Path]:
        """Return rlle's checkpoint, with ten heads of 1,000 classes, and the same weights for timm."""
        ours, theirs = self.work / f"{name}.safetensors", self.work / f"{name}.pth"
        if not ours.exists():
            torch.save(timm.create_model(name, pretrained=True).state_dict(), theirs)
            rlle.attach(f"timm:{name}", weights=theirs, output=ours)
        return ours, theirs

    def clothing_model(self) -> Path:
        if not (path := self.work / "clothing.safetensors").exists():
            rlle.finetune(**self.clothing_options(), output=path)
        return path

    def default_model(self) -> Path:
        if not (path := self.work / "default.safetensors").exists():
            rlle.finetune(backbone=DEFAULT_BACKBONE, data=self.data / "clothing/unseen", device="cpu", output=path)
        return path

    @contextmanager
    def empty_cache(self) -> Iterator[Path]:
        with TemporaryDirectory(dir=self.work) as folder, patch.dict(os.environ, RLLE_CACHE=folder):
            yield Path(folder)

    def clothing_options(self) -> dict[str, object]:
        weights, data = self.models(RESNET_18)[1], self.data / "clothing/train"
        return {"backbone": f"timm:{RESNET_18}", "weights": weights, "data": data, "device": "cpu"}


def score_rate(model: Path, folder: Path, count: int, **options: str) -> float:
    return count / timed(lambda: list(rlle.score(folder, model=model, device="cpu", **options)))


def against_loop(bench: Bench, title: str, model: Path, images: int, loop: tuple[object, ...]) -> Iterator[Row]:
    folder, count = bench.jpegs(images)
    before = score_rate(model, folder, count, precision=COMPUTE.precision)
    peer = count / plain.apart(*loop, folder)[0]
    after = score_rate(model, folder, count, precision=COMPUTE.precision)
    ours, against = fmean([before, after]), f"its library's loop: {peer:.1f}"
    yield Row(f"`score`, {title}, {count:,} JPEGs", f"{ours:.1f} images/s", against, ours / peer)
    if HAS_BF16:
        ours = score_rate(model, *(fewer := bench.jpegs(images // 3)), precision="fp32")
        yield Row(f"in float32, {fewer[1]} JPEGs", f"{ours:.1f} images/s", against, ours / peer)


def against_openvino(bench: Bench, model: Path, images: int, network: torch.nn.Module) -> Row:
    folder, count = bench.jpegs(images)
    compiling = timed(lambda: list(rlle.score(folder / "00000.jpg", model=model, runtime="openvino")))
    bare = plain.bare_openvino(network, COMPUTE.precision)
    before, ours, after = bare(5), score_rate(model, folder, count, runtime="openvino"), bare(5)
    peer, work = fmean([before, after]), f"with `--runtime openvino`, {count:,} JPEGs (compiled in {compiling:.0f} s)"
    return Row(work, f"{ours:.1f} images/s", f"OpenVINO, no decoding: {peer:.1f}", ours / peer)


def default_backbone(bench: Bench) -> Iterator[Row]:
    model = bench.default_model()
    yield from against_loop(bench, "DINOv2-small", model, 1000, (plain.transformers_loop, DINOV2))
    yield against_openvino(bench, model, JPEGS, plain.Pooled(DINOV2))

    scorer, image = rlle.Scorer(model, device="cpu"), (bench.jpegs(8)[0] / "00000.jpg").read_bytes()
    pixels = np.zeros((1, 224, 224, 3), np.uint8)
    sides = (lambda: scorer.score([image]), lambda: scorer.extractor.backend.launch(pixels)())
    ours, peer = (1000 * median(side) for side in zip(*([*map(timed, sides)] for _ in range(100)), strict=True))
    work = "`Scorer.score`, DINOv2-small, one JPEG in memory"
    yield Row(work, f"{ours:.1f} ms", f"our backbone alone: {peer:.1f}", ours / peer)


def in_int8(bench: Bench) -> Iterator[Row]:
    """The sides take turns, and each one's median over three rounds counts."""
    model, (folder, count) = bench.default_model(), bench.jpegs(1000)
    for options in ({"precision": "int8"}, {"runtime": "openvino"}):
        list(rlle.score(folder / "00000.jpg", model=model, **options))  # Compiles.
    bare = plain.bare_openvino(plain.Pooled(DINOV2), "fp32")
    sides = (
        lambda: bare(15),
        lambda: score_rate(model, folder, count, precision="int8"),
        lambda: score_rate(model, folder, count, runtime="openvino"),
    )
    peer, ours, unquantised = map(median, zip(*([side() for side in sides] for _ in range(3)), strict=True))
    work, rate = f"`score --precision int8`, DINOv2-small, {count:,} JPEGs", f"{ours:.1f} images/s"
    yield Row(work, rate, f"OpenVINO in float32, no decoding: {peer:.1f}", ours / peer)
    against = f"`--runtime openvino` in {COMPUTE.precision}: {unquantised:.1f}"
    yield Row("the same", rate, against, ours / unquantised)


def resnet_18(bench: Bench) -> Iterator[Row]:
    model, weights = bench.models(RESNET_18)
    yield from against_loop(bench, "ResNet-18", model, JPEGS, (plain.timm_loop, RESNET_18, weights))


def first_run(bench: Bench) -> dict[str, object]:
    return {"backbone": DEFAULT_BACKBONE, "data": bench.data / "aerial/train", "device": "cpu"}


def first_finetune(bench: Bench) -> Iterator[Row]:
    """The bare pass decodes the same 700 images and computes their features, with the network ready."""

    def first(precision: str) -> float:
        with bench.empty_cache():
            return timed(lambda: rlle.finetune(**first_run(bench), precision=precision, output=bench.work / "first"))

    def bare_pass(scorer: rlle.Scorer) -> float:
        return timed(lambda: list(scorer.extractor.stream(open_source(bench.data / "aerial/train"))))

    for precision in ("bf16", "fp32") if HAS_BF16 else ("fp32",):
        scorer = rlle.Scorer(bench.default_model(), device="cpu", precision=precision)
        before, one, two, after = bare_pass(scorer), first(precision), first(precision), bare_pass(scorer)
        ours, bare = fmean([one, two]), fmean([before, after])
        work = f"A first `finetune`, DINOv2-small, aerial, empty cache, {precision}"
        yield Row(work, f"{ours:.1f} s", f"our bare pass over its images: {bare:.1f}", ours / bare)


def served(bench: Bench) -> Iterator[Row]:
    for fields in serving.rows(bench.clothing_model(), bench.jpegs(JPEGS)[0], round(serving.REQUESTS * bench.share)):
        yield Row(*fields)


PARTS = {
    "default": default_backbone,
    "int8": in_int8,
    "first": first_finetune,
    "serve": served,
    "resnet18": resnet_18,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--share", type=float, default=1.0, help="of the images, for a quick look")
    arguments = parser.parse_args()
    keep_freed_memory()  # As the command does.
    logging.getLogger("rlle").setLevel(logging.ERROR)
    print(f"{torch.get_num_threads()} threads, {COMPUTE.precision}, torch {torch.__version__}\n")
    print("| Work | rlle | Peer | Ratio |\n|---|---|---|---|", flush=True)
    with TemporaryDirectory() as work:
        bench = Bench(arguments.data, Path(work), arguments.share)
        os.environ["RLLE_CACHE"] = str(bench.work / "cache")
        for part in arguments.only:
            for row in PARTS[part](bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
