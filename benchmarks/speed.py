"""The CPU table of docs/results.md: each of rlle's speeds as a ratio to its peer, in one run.

    pip install '.[openvino,serve,transformers]'
    python benchmarks/speed.py DATA [--only PART...] [--share 0.1]

It takes about half an hour on two cores, most of it in the peers. Where rlle's side is short, it runs before and after
its peer, and the mean counts. The plain loops run in processes of their own, since the command tunes the allocator.
Loading models and decoding count; importing counts only for whole processes.
"""

import argparse
import logging
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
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
from PIL import Image
from plain import timed

import rlle
from rlle.core.heads import Heads
from rlle.data.opening import open_source
from rlle.finetuning.plan import make_plan
from rlle.finetuning.sources import TrainingSources
from rlle.finetuning.task import load_task
from rlle.finetuning.training.backbone import BackboneTrainer
from rlle.finetuning.training.objective import Objective
from rlle.finetuning.training.schedule import Schedule, steps_for
from rlle.finetuning.training.tabular import TabularTrainer, fit_heads
from rlle.inference.features import new_table
from rlle.runtime.device import choose_compute
from rlle.runtime.events import listening
from rlle.runtime.memory import keep_freed_memory
from rlle.settings import DEFAULT_BACKBONE, FinetuneSettings, RuntimeSettings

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
    target: float
    at_most: bool = False

    def __str__(self) -> str:
        met = self.ratio <= self.target if self.at_most else self.ratio >= self.target
        target = f"{'≤' if self.at_most else '≥'} {self.target:g}{'' if met else ', **missed**'}"
        return f"| {self.work} | {self.ours} | {self.peer} | {self.ratio:.2f} | {target} |"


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
            torch.manual_seed(0)  # Speed does not depend on the weights, and timm's ViT need not be downloaded.
            torch.save(timm.create_model(name, pretrained="." in name).state_dict(), theirs)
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


def against_loop(
    bench: Bench, title: str, model: Path, images: int, loop: tuple[object, ...], targets: tuple[float, float]
) -> Iterator[Row]:
    """The targets are those with bfloat16 and without."""
    folder, count = bench.jpegs(images)
    before = score_rate(model, folder, count)
    peer = count / plain.apart(*loop, folder)[0]
    ours, against = fmean([before, score_rate(model, folder, count)]), f"its library's loop: {peer:.1f}"
    yield Row(f"`score`, {title}, {count:,} JPEGs", f"{ours:.1f} images/s", against, ours / peer, targets[not HAS_BF16])
    if HAS_BF16:
        ours = score_rate(model, *(fewer := bench.jpegs(images // 3)), precision="fp32")
        yield Row(f"in float32, {fewer[1]} JPEGs", f"{ours:.1f} images/s", against, ours / peer, targets[1])


def against_openvino(bench: Bench, model: Path, images: int, network: torch.nn.Module, target: float) -> Row:
    folder, count = bench.jpegs(images)
    compiling = timed(lambda: list(rlle.score(folder / "00000.jpg", model=model, runtime="openvino")))
    bare = plain.bare_openvino(network, COMPUTE.precision)
    before, ours, after = bare(5), score_rate(model, folder, count, runtime="openvino"), bare(5)
    peer, work = fmean([before, after]), f"with `--runtime openvino`, {count:,} JPEGs (compiled in {compiling:.0f} s)"
    return Row(work, f"{ours:.1f} images/s", f"OpenVINO, no decoding: {peer:.1f}", ours / peer, target)


def default_backbone(bench: Bench) -> Iterator[Row]:
    model = bench.default_model()
    yield from against_loop(bench, "DINOv2-small", model, 1000, (plain.transformers_loop, DINOV2), (4, 1.5))
    yield against_openvino(bench, model, JPEGS, plain.Pooled(DINOV2), 0.9)

    scorer, image = rlle.Scorer(model, device="cpu"), (bench.jpegs(8)[0] / "00000.jpg").read_bytes()
    pixels = np.zeros((1, 224, 224, 3), np.uint8)
    sides = (lambda: scorer.score([image]), lambda: scorer.extractor.backend.launch(pixels)())
    ours, peer = (1000 * median(side) for side in zip(*([*map(timed, sides)] for _ in range(100)), strict=True))
    work = "`Scorer.score`, DINOv2-small, one JPEG in memory"
    yield Row(work, f"{ours:.1f} ms", f"our backbone alone: {peer:.1f}", ours / peer, 1.15, at_most=True)


def in_int8(bench: Bench) -> Iterator[Row]:
    """The sides take turns, and each one's median over five rounds counts."""
    model, (folder, count) = bench.default_model(), bench.jpegs(1000)
    for options in ({"precision": "int8"}, {"runtime": "openvino"}):
        list(rlle.score(folder / "00000.jpg", model=model, **options))  # Compiles.
    bare = plain.bare_openvino(plain.Pooled(DINOV2), "fp32")
    sides = (
        lambda: bare(15),
        lambda: score_rate(model, folder, count, precision="int8"),
        lambda: score_rate(model, folder, count, runtime="openvino"),
    )
    peer, ours, unquantised = map(median, zip(*([side() for side in sides] for _ in range(5)), strict=True))
    work, rate = f"`score --precision int8`, DINOv2-small, {count:,} JPEGs", f"{ours:.1f} images/s"
    yield Row(work, rate, f"OpenVINO in float32, no decoding: {peer:.1f}", ours / peer, 1.7)
    against = f"`--runtime openvino` in {COMPUTE.precision}: {unquantised:.1f}"
    yield Row("the same", rate, against, ours / unquantised, 1)


def scoring(title: str, name: str, images: int, targets: tuple[float, float]) -> Callable[[Bench], Iterator[Row]]:
    def rows(bench: Bench) -> Iterator[Row]:
        model, weights = bench.models(name)
        yield from against_loop(bench, title, model, images, (plain.timm_loop, name, weights), targets)
        yield against_openvino(bench, model, max(images, JPEGS // 2), plain.headless(name, weights), 0.8)

    return rows


def everyday_job(bench: Bench, title: str) -> dict[str, float]:
    """Return the seconds of each phase of a first `finetune`, and of `score`."""
    seconds: Counter[str] = Counter()

    @contextmanager
    def phase(name: str, _: object, unit: str) -> Iterator[Callable[[int], None]]:
        started = time.perf_counter()
        yield lambda _: None
        seconds["`finetune`: the heads" if unit == "steps" else "`finetune`: features"] += time.perf_counter() - started

    model = bench.work / f"{title}.safetensors"
    with listening(phase):
        whole = timed(lambda: rlle.finetune(**first_run(bench), output=model))
    seconds["`finetune`: the rest"] = whole - seconds.total()
    return {**seconds, "`score`": timed(lambda: list(rlle.score(bench.jpegs(400)[0], model=model, device="cpu")))}


def first_run(bench: Bench) -> dict[str, object]:
    return {"backbone": DEFAULT_BACKBONE, "data": bench.data / "aerial/train", "device": "cpu"}


@contextmanager
def busy_cores() -> Iterator[None]:
    spin = "import os, sys; os.sched_setaffinity(0, [int(sys.argv[1])])\nwhile True: pass"
    others = [subprocess.Popen([sys.executable, "-c", spin, str(core)]) for core in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


def everyday(bench: Bench) -> Iterator[Row]:
    """A first run with the default backbone, against the same with a holdout, `teach`, and a busy machine."""
    bench.default_model()  # Imports the backbone's library.
    with bench.empty_cache():
        held_out = timed(lambda: rlle.finetune(**first_run(bench), holdout=0.15, output=bench.work / "held-out"))
    with bench.empty_cache():
        idle, examples = everyday_job(bench, "idle"), sorted(bench.data.glob("aerial/unseen/*/*"))[:30]
        teaching = timed(lambda: rlle.teach(model=bench.work / "idle.safetensors", unknown=examples, device="cpu"))
    first = sum(idle.values()) - idle["`score`"]
    work = "A first `finetune`, DINOv2-small, aerial, out of fold"
    yield Row(work, f"{first:.1f} s", f"with `--holdout 0.15`: {held_out:.1f}", first / held_out, 2, at_most=True)
    work = "`teach`, 30 examples"
    yield Row(work, f"{teaching:.1f} s", f"that first run: {first:.1f}", teaching / first, 0.2, at_most=True)
    with bench.empty_cache(), busy_cores():
        busy = everyday_job(bench, "busy")
    for name, seconds in busy.items():
        work, peer = f"With another program on every core, {name}", f"idle: {idle[name]:.1f}"
        yield Row(work, f"{seconds:.1f} s", peer, seconds / idle[name], 3, at_most=True)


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
        yield Row(work, f"{ours:.1f} s", f"our bare pass over its images: {bare:.1f}", ours / bare, 1.25, at_most=True)


def served(bench: Bench) -> Iterator[Row]:
    for fields in serving.rows(bench.clothing_model(), bench.jpegs(JPEGS)[0], round(serving.REQUESTS * bench.share)):
        yield Row(*fields)


def heads_overhead(bench: Bench) -> Iterator[Row]:
    """Time the parts apart: the machine's noise is larger than their difference."""
    folder, count = bench.jpegs(200)
    for path in (bench.clothing_model(), bench.models(RESNET_18)[0]):
        scorer, batches = rlle.Scorer(path, device="cpu"), []
        heads, threads = scorer.checkpoint.classifier.heads, torch.get_num_threads()
        layer = torch.nn.Linear(heads.features, heads.classes).requires_grad_(False)
        stream = scorer.extractor.stream
        list(stream(open_source(folder / "00000.jpg")))
        backbone = threads * timed(lambda: batches.extend(stream(open_source(folder))))  # noqa: B023

        torch.set_num_threads(1)  # As in an inference stream, so these are a core's seconds too.
        many, one = (
            backbone + median(timed(lambda: list(map(step, batches))) for _ in range(5))  # noqa: B023
            for step in (scorer._judge, lambda batch: layer(batch.encoded.features).softmax(1).max(1))  # noqa: B023
        )
        torch.set_num_threads(threads)
        work = f"10 heads of {heads.classes:,} classes and their scores, ResNet-18"
        peer = f"one linear layer: {1000 * one / count:.2f}"
        yield Row(work, f"{1000 * many / count:.2f} core ms an image", peer, many / one, 1.03, at_most=True)


def large_photos(bench: Bench) -> Iterator[Row]:
    (model, weights), (small, count) = bench.models(RESNET_18), bench.jpegs(256)
    (folder := bench.work / "large").mkdir()
    grain = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1)).astype(np.int16)  # Or the files would be tiny.
    for number, path in enumerate(sorted(small.iterdir())):
        if number < 16:
            pixels = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC))
            Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(folder / path.name, quality=90)
        else:
            shutil.copy(folder / f"{number % 16:05}.jpg", folder / path.name)
    before = score_rate(model, folder, count)
    peer = count / plain.apart(plain.timm_loop, RESNET_18, weights, folder)[0]
    ours, size = fmean([before, score_rate(model, folder, count)]), fmean(p.stat().st_size for p in folder.iterdir())
    work = f"`score`, ResNet-18, {count} JPEGs of 12 megapixels and {size / 1e6:.1f} MB"
    yield Row(work, f"{ours:.1f} images/s", f"its library's loop: {peer:.1f}", ours / peer, 4)


def process_seconds(*words: object) -> float:
    return timed(lambda: subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True))


def one_image(bench: Bench) -> Iterator[Row]:
    command = ("-m", "rlle", "score", bench.jpegs(8)[0] / "00000.jpg", "--model", bench.clothing_model())
    rounds = [(process_seconds(*command), process_seconds("-c", "import torch, timm")) for _ in range(9)]
    ours, peer = map(median, zip(*rounds, strict=True))
    work = "`score`, one image, whole process"
    yield Row(work, f"{ours:.1f} s", f"`import torch, timm`: {peer:.1f}", ours / peer, 1.2, at_most=True)


def heads_mode(bench: Bench) -> Iterator[Row]:
    train, test, model = bench.data / "clothing/train", bench.data / "clothing/test", bench.work / "cold.safetensors"
    options = bench.clothing_options()
    with bench.empty_cache() as cache:
        cold = timed(lambda: rlle.finetune(**options, output=model))
        shards = set(cache.glob("features/*/*"))
        warm = timed(lambda: rlle.finetune(**options, weight_decay=0.02, heads=8, output=bench.work / "warm"))
        passes = "no" if shards == set(cache.glob("features/*/*")) else "a"
    epochs = max(1, round(10 * bench.share))
    peer, trained = plain.apart(plain.frozen_backbone_loop, RESNET_18, train, epochs)
    right = rlle.evaluate(test, model=model, device="cpu")["in_distribution"]["accuracy"]
    peer, scaled = peer * 10 / epochs, "" if epochs == 10 else f" (scaled from {epochs})"
    against = f"10 epochs through the frozen backbone{scaled}: {peer:.0f}, {plain.accuracy(trained, test):.1%}"
    yield Row("`finetune --mode heads`, clothing, empty cache", f"{cold:.1f} s, {right:.1%}", against, peer / cold, 15)
    yield Row(
        f"with new settings, and {passes} backbone pass", f"{warm:.1f} s", f"its first run: {cold:.1f}", cold / warm, 2
    )


def joint_step(bench: Bench) -> Iterator[Row]:
    pixels, labels = torch.randint(256, (48, 224, 224, 3), dtype=torch.uint8), torch.randint(7, (48,))
    network, images = timm.create_model(RESNET_18, num_classes=7).train(), torch.randn(48, 3, 224, 224)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5)

    def plain_step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()

    def our_step(precision: str) -> Callable[[], object]:
        settings = FinetuneSettings(backbone=RESNET_18, mode="joint", device="cpu", precision=precision)
        classifier, schedule = rlle.load(bench.clothing_model()).train(), Schedule(1000, [1000], 32, 100, 0)
        sources = TrainingSources(open_source(bench.data / "clothing/train"), None, [])
        plan = make_plan(settings, load_task(settings, sources), choose_compute(settings))
        run = BackboneTrainer(classifier, Objective("fs-rlle", 1e-3), schedule, plan)
        return lambda: run.step(0, pixels, labels[:32])

    targets = {"bf16": 2, "fp32": 1.1} if HAS_BF16 else {"fp32": 1.1}
    steps = [plain_step, *map(our_step, targets)]
    _, *rounds = ([timed(step) for step in steps] for _ in range(4))
    peer, *ours = map(median, zip(*rounds, strict=True))
    for (precision, target), seconds in zip(targets.items(), ours, strict=True):
        work = f"A `joint` step, ResNet-18, 48 images, {precision}"
        yield Row(work, f"{seconds:.2f} s", f"a plain float32 step: {peer:.2f}", peer / seconds, target)


def anonymous_mib() -> float:
    """Memory that is backed by no file, so that the system can't take it back."""
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) / 1024


def many_classes(bench: Bench) -> Iterator[Row]:
    def epoch(images: int) -> tuple[float, float]:
        before, features = anonymous_mib(), new_table(images + 1000, 2048)
        for part in features.split(1000):
            part.uniform_()
        held = anonymous_mib() - before
        schedule = Schedule(images, [1000], 256, steps_for(1, images, 256), 0)
        arguments = (Heads(2048, 1000), features, torch.randint(1000, (images,)), Objective("fs-rlle", 1 / images))
        return timed(lambda: fit_heads(*arguments, TabularTrainer(schedule, 1e-3, 0.01))), held

    few, many = round(10_000 * bench.share), round(100_000 * bench.share)
    (before, _), (large, held), (after, _) = epoch(few), epoch(many), epoch(few)
    small, work = fmean([before, after]), f"An epoch of heads for 1,000 classes, {many:,} by 2,048 features"
    ours = f"{large:.0f} s; {held:.0f} of {many * 2048 * 4 >> 20} MiB not mapped"
    yield Row(work, ours, f"ten times that on {few:,}: {10 * small:.0f}", large / (10 * small), 1.1, at_most=True)


PARTS = {
    "default": default_backbone,
    "int8": in_int8,
    "first": first_finetune,
    "everyday": everyday,
    "serve": served,
    "resnet18": scoring("ResNet-18", RESNET_18, JPEGS, (4, 2)),
    "resnet50": scoring("ResNet-50", "resnet50.a1_in1k", 600, (4, 2)),
    "vit": scoring("ViT-B/16", "vit_base_patch16_224", 256, (3, 1.1)),
    "overhead": heads_overhead,
    "photos": large_photos,
    "process": one_image,
    "heads": heads_mode,
    "joint": joint_step,
    "classes": many_classes,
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
    print("| Work | rlle | Peer | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    with TemporaryDirectory() as work:
        bench = Bench(arguments.data, Path(work), arguments.share)
        os.environ["RLLE_CACHE"] = str(bench.work / "cache")
        for part in arguments.only:
            for row in PARTS[part](bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
