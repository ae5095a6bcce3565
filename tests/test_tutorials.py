"""The tutorial and the inspection guide, typed as they are printed, on generated images and a tiny backbone."""

import csv
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import COLOURS, COMMAND, ok, picture, tiny_network
from timm.models._hub import save_for_hf

import rlle

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[1] / "docs"
PRINTED_ADDRESS = "http://127.0.0.1:8000"
YELLOW = (230, 220, 40)


def commands_of(page):
    """Return what follows each prompt of a page."""
    text = (DOCS / page).read_text(encoding="utf-8").replace("\\\n", "")
    return re.findall(r"^\$ (.*)", text, re.MULTILINE)


@contextmanager
def server(words):
    """Start `rlle serve` on a free port, and yield its address."""
    with subprocess.Popen([*COMMAND, *words, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            announcement = next(line for line in process.stderr if "Serving on" in line)
            yield re.search(r"http://127\.0\.0\.1:\d+", announcement)[0]
        finally:
            process.terminate()


def shell(line):
    environment = os.environ | {"no_proxy": "*"}
    return subprocess.run(line, shell=True, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout


def mark(rows, truth):
    """Save what a person would save from the review page. `truth` has the label of each file's content."""
    with Path("labels.csv").open("w", newline="") as file:
        marks = [(row["path"], truth[Path(row["path"]).read_bytes()]) for row in rows]
        csv.writer(file).writerows([("path", "label"), *marks])


def follow(page, truth):
    """Run every command of a page, and return what each printed: a `Result` for rlle's own, else the text."""
    save_for_hf(tiny_network(), "tiny", safe_serialization=True)
    small = ["--backbone", "local-dir:tiny", "--image-size", 64]
    printed = []
    address = None
    with ExitStack() as running:
        for line in commands_of(page):
            program, *words = shlex.split(line)
            if program != "rlle":
                printed.append(shell(line.replace(PRINTED_ADDRESS, address) if PRINTED_ADDRESS in line else line))
            elif words[0] == "serve":
                address = running.enter_context(server(words))
            elif words[0] == "finetune":
                printed.append(ok(*words, *small, "--head-steps", 600, "--head-lr", 0.01))
            else:
                printed.append(ok(*words))
            if words[0] == "review":
                mark(printed[-1].rows, truth)
    return printed


def write(folder, names, draw):
    Path(folder).mkdir(parents=True, exist_ok=True)
    files = [Path(folder, name) for name in names]
    for file in files:
        draw().save(file)
    return files


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_tutorial_ends_with_a_taught_model_that_serves(task):
    rng = np.random.default_rng(0)
    shutil.copytree(task.train, "photos/train")
    shutil.copytree(task.test, "photos/test")
    names = [f"{number:03}.jpg" for number in range(40)]
    write("photos/unseen", names, lambda: picture(YELLOW, rng))
    known = write("photos/pool", names[0::2], lambda: picture(COLOURS["red"], rng))
    strange = write("photos/pool", names[1::2], lambda: picture(YELLOW, rng))
    truth = {file.read_bytes(): "red" for file in known} | {file.read_bytes(): "unknown" for file in strange}

    *_, last_answer = follow("tutorial.md", truth)

    taught = rlle.info()
    assert [step["command"] for step in taught["history"]] == ["finetune", "teach"]
    assert taught["training"]["unknown"] > 0
    assert f"x-model-id: {taught['id']}" in last_answer
    assert {file.read_bytes() for file in strange} <= {file.read_bytes() for file in Path("inbox").glob("*.*")}


def test_the_inspection_guide_finds_spots_and_bounds_their_escapes():
    rng = np.random.default_rng(0)
    numbers = itertools.count()

    def tiles(folder, count, spot=None):
        def draw():
            image = picture(COLOURS["red"], rng)
            if spot:
                left, top = rng.integers(24, size=2)
                image.paste(spot, (left, top, left + 16, top + 16))
            return image

        return write(folder, [f"tile{next(numbers)}_exp1.png" for _ in range(count)], draw)

    for split in ("train", "test"):
        tiles(f"parts/{split}/good", 60)
        tiles(f"parts/{split}/dent", 30, spot="black")
    tiles("parts/unseen", 20, spot="cyan")
    truth = {file.read_bytes(): "good" for file in tiles("today", 10)}
    truth |= {file.read_bytes(): "unknown" for file in tiles("today", 5, spot="black")}

    _, first_evaluation, *_ = follow("inspection.md", truth)

    assert rlle.info()["classes"] == ["good"]
    assert first_evaluation.json["ood"]["unseen"]["caught"] > 0.9
    assert rlle.info("next.safetensors")["training"]["unknown"] > 0
    report = json.loads(Path("report.json").read_text())
    assert report["in_distribution"]["passed"]["dent"]["good"] <= 0.05
    assert report["in_distribution"]["passed"]["good"]["good"] > 0.5
