"""Small defects, and whether strays, a second product, small classes or lessons blind a threshold.

    pip install '.[benchmarks]'
    python benchmarks/thresholds.py DATA [--only PART...] [--seeds 3]

DATA holds {clothing,grocery,steel,aerial,tiles}/{train,test,unseen} and tiles/masks. A model of good tiles must tell
`test/good` from the other images of `test` and `unseen`. Caught and false alarms are the shares that are `unknown`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import distance_transform_edt
from sklearn.metrics import roc_auc_score
from tables import TASKS, Bench, Figures, run, shuffled

import rlle
from rlle.core.patch_bank import strangeness_of
from rlle.data.items import FileItem
from rlle.inference.encoder import PatchTap
from rlle.inference.explanation import heat_of
from rlle.inference.scorer import Scorer
from rlle.settings import ScorerSettings

GROUPS = r"tile(\d+)"
GOOD = "good"
STEEL = "crazing"
STRAY_SHARE = 0.05
LESSONS, LESSON_IMAGES = 10, 5
HELD_OUT_SHARE = 0.3
# A peak is near a defect within this share of the picture's sides: one patch of the default backbone.
NEAR = 1 / 16
MASK_SIDE = 256


@dataclass(frozen=True)
class Judged:
    novelty: np.ndarray
    unknown: np.ndarray
    heat: list[np.ndarray]


def judged(model: Path, files: Sequence[Path]) -> Judged:
    """What `score` gives, but from cached patches: each of the many banks would else cost a pass of the backbone."""
    scorer = Scorer.from_settings(ScorerSettings(model=str(model)))
    bank = scorer.checkpoint.bank
    images = scorer.extractor.tapping(PatchTap(bank.layer)).extract([FileItem(str(file), None) for file in files], None)
    search = bank.search(torch.device("cpu"), scorer.compute.dtype)
    distances = torch.cat([search.distances(part) for part in images.patches.split(8)])
    scored = scorer.score_set(replace(images, strangeness=strangeness_of(distances)), "images")
    heat = heat_of(scorer.checkpoint, scored.prediction, distances, [Image.open(file).size for file in files])
    return Judged(scored.prediction.novelty.numpy(), scored.unknown.numpy(), heat)


def trained(bench: Bench, labels: dict[Path, str], seed: int) -> tuple[Path, list[str]]:
    """Return the model, and the images that it set aside."""
    model = bench.work / "model.safetensors"
    groups = GROUPS if any("tile" in file.name for file in labels) else None
    report = rlle.finetune(
        **bench.options, data=bench.table(labels), groups=groups, novelty="local", seed=seed, output=model
    )
    return model, report["strays"]


def measured(title: str, model: Path, good: Sequence[Path], faulty: Sequence[Path]) -> Figures:
    found = judged(model, [*good, *faulty])
    is_faulty = np.arange(len(found.novelty)) >= len(good)
    yield title, "AUROC", 100 * roc_auc_score(is_faulty, found.novelty)
    yield title, "Caught", 100 * found.unknown[is_faulty].mean()
    yield title, "False alarms", 100 * found.unknown[~is_faulty].mean()


def good_tiles(bench: Bench) -> dict[Path, str]:
    return dict.fromkeys(bench.files(f"tiles/train/{GOOD}/*"), GOOD)


def test_tiles(bench: Bench) -> tuple[list[Path], list[Path]]:
    files = bench.files("tiles/test/*/*", "tiles/unseen/*/*")
    return [file for file in files if file.parent.name == GOOD], [file for file in files if file.parent.name != GOOD]


def contaminations(bench: Bench, seed: int) -> dict[str, list[Path]]:
    count = round(len(good_tiles(bench)) * STRAY_SHARE / (1 - STRAY_SHARE))
    blank = [bench.work / f"blank-{number}.jpg" for number in range(count)]
    rng = np.random.default_rng(seed)
    for file in blank:
        Image.fromarray(rng.integers(0, 4, (240, 320), dtype=np.uint8)).save(file)
    defects = [file for file in bench.files("tiles/train/*/*") if file.parent.name != GOOD]
    return {
        "Clean": [],
        "5% blank frames": blank,
        "5% of another product": shuffled(bench.files(f"steel/train/{STEEL}/*"), seed)[:count],
        "5% real defects": shuffled(defects, seed)[:count],
    }


def located(bench: Bench, title: str, faulty: Sequence[Path], maps: Sequence[np.ndarray]) -> Figures:
    size = (MASK_SIDE, MASK_SIDE)
    misses = []
    for file, heat in zip(faulty, maps, strict=True):
        mask = np.asarray(Image.open(bench.data / f"tiles/masks/{file.stem}.png").convert("L").resize(size)) > 127
        smooth = np.asarray(Image.fromarray(heat).resize(size, Image.Resampling.BICUBIC))
        misses.append(distance_transform_edt(~mask).flat[smooth.argmax()] / MASK_SIDE if mask.any() else np.inf)
    yield title, "Hits", 100 * np.mean(np.array(misses) == 0)
    yield title, "Near hits", 100 * np.mean(np.array(misses) <= NEAR)


def strays(bench: Bench, seed: int) -> Figures:
    good, faulty = test_tiles(bench)
    for title, added in contaminations(bench, seed).items():
        model, set_aside = trained(bench, good_tiles(bench) | dict.fromkeys(added, GOOD), seed)
        yield from measured(title, model, good, faulty)
        yield title, "Images set aside", len(set_aside)
        if not added:
            yield from located(bench, title, faulty, judged(model, faulty).heat)


def patchcore(bench: Bench, seed: int) -> Figures:
    from patchcore import PatchCore, check_coreset

    check_coreset()
    good, faulty = test_tiles(bench)
    for title in ("Clean", "5% real defects"):
        peer = PatchCore()
        peer.fit([*good_tiles(bench), *contaminations(bench, seed)[title]], seed)
        scores, maps = peer.score([*good, *faulty])
        yield title, "AUROC", 100 * roc_auc_score([0] * len(good) + [1] * len(faulty), scores)
        yield from located(bench, title, faulty, maps[len(good) :].numpy())
        yield title, "MB of patches", peer.megabytes


def products(bench: Bench, seed: int) -> Figures:
    """Steel's faults are its two unseen kinds."""
    tiles = good_tiles(bench)
    steel = bench.files(f"steel/train/{STEEL}/*")
    steel_test = (bench.files(f"steel/test/{STEEL}/*"), bench.files("steel/unseen/**/*"))
    yield from measured("Steel alone", trained(bench, dict.fromkeys(steel, STEEL), seed)[0], *steel_test)
    for title, label in (("in one folder", GOOD), ("as two classes", STEEL)):
        model, _ = trained(bench, tiles | dict.fromkeys(steel, label), seed)
        yield from measured(f"Tiles, {title}", model, *test_tiles(bench))
        yield from measured(f"Steel, {title}", model, *steel_test)


def lessons(bench: Bench, seed: int) -> Figures:
    """Half of the good test tiles are the pool, whose strangest are taught. The other half is measured."""
    good, faulty = test_tiles(bench)
    tile_of = {file: file.name.partition("_")[0] for file in good}
    in_pool = set(shuffled(sorted(set(tile_of.values())), seed)[::2])
    pool = [file for file in good if tile_of[file] in in_pool]
    fresh = [file for file in good if file not in pool]
    model, _ = trained(bench, good_tiles(bench), seed)
    yield from measured("Before", model, fresh, faulty)
    for _ in range(LESSONS):
        strangest = [pool[at] for at in np.argsort(-judged(model, pool).novelty)[:LESSON_IMAGES]]
        rlle.teach(bench.table(strangest), model=model)
        pool = [file for file in pool if file not in strangest]
    yield from measured(f"After {LESSONS} lessons", model, fresh, faulty)


def clean_tasks(bench: Bench, seed: int) -> Figures:
    for task in (*TASKS, "tiles"):
        options = {"data": bench.data / task / "train", "groups": GROUPS if task == "tiles" else None}
        report = rlle.finetune(**bench.options, **options, seed=seed, output=bench.work / "model.safetensors")
        yield task, "Set aside", 100 * len(report["strays"]) / len(bench.files(f"{task}/train/*/*"))


def class_sizes(bench: Bench, seed: int) -> Figures:
    """Three times, some training images of each class of grocery are held out. Classes are ranked by their size."""
    classes = sorted(
        (bench.files(f"grocery/train/{folder.name}/*") for folder in (bench.data / "grocery/train").iterdir()), key=len
    )
    thirds = {"Smallest third": classes[: len(classes) // 3], "Largest third": classes[-(len(classes) // 3) :]}
    model = bench.work / "model.safetensors"
    for turn in range(round(1 / HELD_OUT_SHARE)):
        held_out = {file for files in classes for file in shuffled(files, seed)[turn :: round(1 / HELD_OUT_SHARE)]}
        training = [file for files in classes for file in files if file not in held_out]
        rlle.finetune(**bench.options, data=bench.table(training), seed=seed, output=model)
        for title, part in thirds.items():
            table = bench.table([file for files in part for file in files if file in held_out], "held-out.csv")
            yield title, "False alarms", 100 * rlle.evaluate(table, model=model)["in_distribution"]["false_alarm_rate"]


PARTS = {
    "strays": strays,
    "products": products,
    "lessons": lessons,
    "clean-tasks": clean_tasks,
    "class-sizes": class_sizes,
    "patchcore": patchcore,
}

if __name__ == "__main__":
    run(__doc__, PARTS)
