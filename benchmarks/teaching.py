"""What one round of `serve --keep`, `review` and `teach` gains, and how the time of `teach` grows with the model.

    pip install '.[serve]' httpx
    python benchmarks/teaching.py DATA [--only loop speed] [--seeds 3]

DATA holds {clothing,grocery,steel,aerial}/{train,test,unseen} and food27/{train,unseen}.parquet. Half of `test` and
`unseen` goes to the server, the picks get their true labels, and the other half is measured.
"""

import resource
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet
from fastapi.testclient import TestClient
from tables import TASKS, Bench, Figures, run, shuffled

import rlle
from rlle.core.copies import representatives
from rlle.data.items import FileItem
from rlle.data.kept import kept_name
from rlle.inference.comparison import Comparison
from rlle.inference.scorer import Scorer
from rlle.inference.shots import groups_of_shots
from rlle.server.app import create_app
from rlle.settings import ScorerSettings
from rlle.settings.serving import ServeSettings

PICKS = 30
FILES_IN_A_REQUEST = 32
SIZES = (1_500, 15_000)
FOOD = {"backbone": "resnet18.a1_in1k", "image_size": 64, "resolution": 64}


def kept_by_the_server(model: Path, files: list[Path], folder: Path) -> dict[Path, Path]:
    """Return the copy that the server kept of each file, if it did."""
    shutil.rmtree(folder, ignore_errors=True)
    with TestClient(create_app(ServeSettings(model=str(model), keep=str(folder)))) as client:
        for start in range(0, len(files), FILES_IN_A_REQUEST):
            uploads = [("files", (file.name, file.read_bytes())) for file in files[start : start + FILES_IN_A_REQUEST]]
            client.post("/score", files=uploads).raise_for_status()
    copies = {copy.name: copy for copy in folder.rglob("*.*")}
    return {file: copies[name] for file in files if (name := kept_name(file.read_bytes())) in copies}


def reviewed(bench: Bench, model: Path, kept: dict[Path, Path]) -> list[Path]:
    """The cards' pictures and heat maps would take most of the time, and decide nothing."""
    originals = {str(copy): file for file, copy in kept.items()}
    with patch("rlle.reports.page.choosing.compare", lambda shown, *_, **__: [Comparison(None, None, [])] * len(shown)):
        rows = rlle.review(*originals, model=model, n=PICKS, output=bench.work / "review.html")
    return [originals[row.path] for row in rows]


def strangest(model: Path, pool: list[Path]) -> list[Path]:
    """The picks of 0.4.0: the most novel of the images that were unknown, without near-copies."""
    scorer = Scorer.from_settings(ScorerSettings(model=str(model)))
    images = scorer.features([FileItem(str(file), None) for file in pool], "pool", None)
    images = images.where(scorer.score_set(images, "pool").unknown.tolist())
    novelty = scorer.predict(images).novelty
    groups = groups_of_shots(images, novelty, PICKS, scorer)
    rows = representatives(novelty, images.values, PICKS, scorer.checkpoint.landmarks.anchors, groups)
    return [Path(images.items[row].path) for row in rows]


def loop(bench: Bench, seed: int) -> Figures:
    model = bench.work / "model.safetensors"
    taught = bench.work / "taught.safetensors"
    for task in TASKS:
        rlle.finetune(**bench.options, data=bench.data / task / "train", seed=seed, output=model)
        test = shuffled(bench.files(f"{task}/test/*/*"), seed)
        unseen = shuffled(bench.files(f"{task}/unseen/**/*"), seed)
        known, strange = test[::2], unseen[::2]
        sets = {"data": bench.table(test[1::2], "test.csv"), "ood": {"near": bench.table(unseen[1::2], "near.csv")}}
        kept = kept_by_the_server(model, shuffled([*known, *strange], seed), bench.work / "inbox")
        pools = {"a tenth": [*known, *strange[: len(known) // 9]], "a third": [*known[: 2 * len(strange)], *strange]}
        for share, pool in pools.items():
            picks = {
                "Nothing": [],
                "`review`": reviewed(bench, model, {file: kept[file] for file in pool if file in kept}),
                "The strangest, as in 0.4.0": strangest(model, pool),
                "At random": shuffled(pool, seed)[:PICKS],
            }
            for title, files in picks.items():
                if files:
                    answers = {file: "unknown" if file in strange else file.parent.name for file in files}
                    rlle.teach(bench.table(answers), model=model, output=taught)
                report = rlle.evaluate(**sets, model=taught if files else model)
                yield title, f"Caught, {share} unknown", 100 * report["ood"]["near"]["caught"]
                yield title, f"False alarms, {share}", 100 * report["in_distribution"]["false_alarm_rate"]


def speed(bench: Bench, seed: int) -> Figures:
    """The CPU time of the whole command, for a lesson of 30 examples of unknowns."""
    lesson = bench.work / "lesson.parquet"
    unseen = pyarrow.parquet.read_table(bench.data / "food27/unseen.parquet")
    pyarrow.parquet.write_table(unseen.take(shuffled(range(len(unseen)), seed)[:PICKS]), lesson)
    seconds = []
    for size in SIZES:
        model = bench.work / f"{size}.safetensors"
        if not model.exists():
            food = pyarrow.parquet.read_table(bench.data / "food27/train.parquet")
            pyarrow.parquet.write_table(
                food.take(np.sort(shuffled(range(len(food)), 0)[:size])), bench.work / "food.parquet"
            )
            rlle.finetune(**FOOD, data=bench.work / "food.parquet", output=model)
        (bench.work / "taught.safetensors").unlink(missing_ok=True)
        flags = ["--unknown", lesson, "--model", model, "-o", bench.work / "taught.safetensors"]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, "-m", "rlle", "teach", *flags], check=True, capture_output=True)
        seconds.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
        yield f"{size:,} images", "CPU seconds", seconds[-1]
        yield f"{size:,} images", "In % of the first", 100 * seconds[-1] / seconds[0]


if __name__ == "__main__":
    run(__doc__, {"loop": loop, "speed": speed})
