import io
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import encode, ok
from PIL import Image

import rlle
from rlle.data.items import FileItem
from rlle.runtime import streams

FORMS = {
    "str": str,
    "path": Path,
    "bytes": Path.read_bytes,
    "bytearray": lambda path: bytearray(path.read_bytes()),
    "memoryview": lambda path: memoryview(path.read_bytes()),
    "picture": Image.open,
    "array": lambda path: np.asarray(Image.open(path)),
    "view of BGR": lambda path: np.asarray(Image.open(path))[..., ::-1].copy()[..., ::-1],
}


@pytest.fixture(scope="module")
def files(task):
    return [*sorted(task.test.glob("*/*.png")), *sorted(task.strange.iterdir())]


@pytest.fixture(scope="module")
def scorer(model):
    return rlle.Scorer(model, device="cpu", precision="fp32")


def nameless(rows):
    return [replace(row, path="") for row in rows]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_gives_the_row_of_the_command(model, files, form):
    expected = ok("score", *files, "--model", model, "--top-k", 2, "--false-alarm", 0.2, "--coverage", 0.9).rows
    rows = rlle.Scorer(model, top_k=2, false_alarm=0.2, coverage=0.9).score(map(FORMS[form], files))
    names = list(map(str, files)) if form in ("str", "path") else [f"#{position}" for position in range(len(files))]
    assert [row.to_dict() for row in rows] == [row | {"path": name} for row, name in zip(expected, names, strict=True)]


def test_a_picture_is_turned_upright_and_put_on_white_like_its_file_and_stays_as_it_was(scorer, files):
    exif, picture = Image.Exif(), Image.open(files[0]).convert("RGBA")
    exif[0x0112] = 6
    picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    opened = Image.open(io.BytesIO(data := encode(picture, exif=exif)))
    upright = np.rot90(np.asarray(picture), -1)
    first, *others = (nameless(scorer.score([image])) for image in (data, opened, upright))
    assert others == [first, first] and first != nameless(scorer.score([picture]))
    assert np.array_equal(opened, picture)


def test_grey_arrays_and_a_stack_of_arrays(scorer, files):
    stack = np.stack([np.asarray(Image.open(path)) for path in files[:3]])
    assert scorer.score(stack) == scorer.score(list(stack))
    grey = stack[0, ..., 0]
    assert (
        len({row.novelty for image in (grey, grey[..., None], np.dstack([grey] * 3)) for row in scorer.score([image])})
        == 1
    )
    assert scorer.score([]) == []


def test_an_unreadable_image_gets_an_error_row_and_shifts_no_other(scorer, files):
    whole, closed = files[0].read_bytes(), Image.open(files[0])
    closed.close()
    broken = {
        "No such file": "nowhere.png",
        "not a regular file": files[0].parent,
        "the file is empty": b"",
        "not an image": b"<html>",
        "truncated": Image.open(io.BytesIO(whole[:900])),
        "damaged": closed,
        "no pixels": np.zeros((0, 4, 3), np.uint8),
        "has no pixels": Image.new("RGB", (0, 0)),
    }
    first, *errors, last = scorer.score([files[0], *broken.values(), files[-1]])
    assert [first, last] == scorer.score([files[0], files[-1]])
    for reason, row in zip(broken, errors, strict=True):
        assert reason in row.error and row == rlle.Score(path=row.path, error=row.error)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        *(([b"", wrong], "Image #1 is of type") for wrong in (None, 7, [[0]], torch.zeros(8, 8, 3), io.BytesIO())),
        ([np.zeros((8, 8, 3))], "array of float64"),
        ([np.zeros((3, 8, 8), np.uint8)], r"uint8 \[3, 8, 8\]"),
        ([np.zeros(8, np.uint8)], "Pass uint8 RGB"),
        *((one, "list of images") for one in ("a.png", Path("a.png"), b"x", Image.new("RGB", (8, 8)), None)),
        (np.zeros((8, 8, 3), np.uint8), "list of images"),
    ],
)
def test_a_wrong_type_is_an_input_error(scorer, images, message):
    with pytest.raises(rlle.InputError, match=message):
        scorer.score(images)


def test_the_other_functions_point_to_the_scorer(task, model):
    array = np.zeros((8, 8, 3), np.uint8)
    for call in (rlle.score, rlle.drift, rlle.evaluate, rlle.calibrate, lambda *given, **_: rlle.select(*given, n=1)):
        for wrong in (array, [task.test], b"bytes", Image.fromarray(array)):
            with pytest.raises(rlle.InputError, match=r"use rlle\.Scorer"):
                call(wrong, model=model)
    with pytest.raises(rlle.InputError, match="should be a path"):
        rlle.Scorer(rlle.load(model))


def test_it_loads_once_from_the_default_checkpoint(scorer, model, files, empty_cache):
    shutil.copy(model, "rlle.safetensors")
    loaded = rlle.Scorer()
    Path("rlle.safetensors").unlink()
    assert loaded.score(files) == scorer.score(files) and loaded.classes == ["blue", "green", "red"]
    assert not empty_cache.exists()


def test_an_uncalibrated_model_warns_once(task, files, caplog):
    ok("attach", *task.backbone)
    with caplog.at_level(logging.WARNING, "rlle"):
        scorer = rlle.Scorer()
        assert {scorer.score(files[:1])[0].verdict for _ in range(2)} == {None}
    assert ["heads are not trained" in message for message in caplog.messages] == [True]


def test_threads_share_one_scorer_and_even_their_pictures(model, files, four_threads):
    scorer, pictures = rlle.Scorer(model, batch_size=4), list(map(Image.open, files))
    parts = [slice(start, start + size) for start in range(0, 36, 6) for size in (1, 3, 20)]
    expected = [nameless(scorer.score(files[part])) for part in parts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda part: nameless(scorer.score(pictures[part])), parts)) == expected
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 4


def test_a_new_thread_keeps_every_core_though_another_is_starting_its_streams(model, files, four_threads):
    scorer = rlle.Scorer(model)
    with ThreadPoolExecutor(1) as caller:
        with streams._thread_counts:
            torch.set_num_threads(2)
            wait([caller.submit(scorer.score, files[:1])], timeout=0.5)
            torch.set_num_threads(4)
        assert caller.submit(torch.get_num_threads).result() == 4


@pytest.mark.slow
def test_the_library_leaves_its_process_alone_and_the_command_does_not(task, model):
    script = """
import ctypes, gc, sys, warnings
from PIL import Image

class Library(ctypes.CDLL):
    def mallopt(self, *given):
        tuned.append(given)

def state():
    about_pillow = [each for each in warnings.filters if "PIL" in str(each)]
    return Image.MAX_IMAGE_PIXELS, about_pillow, list(tuned)

tuned, ctypes.CDLL = [], Library
before, pace = state(), gc.get_threshold()
import rlle
list(rlle.score(sys.argv[2], model=sys.argv[4]))
rlle.Scorer(sys.argv[4]).score([b""])
assert state() == before and gc.get_threshold() == pace
from rlle.cli.main import process
assert process() == 0
print([old != new for old, new in zip(before, state())], file=sys.stderr)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    words = [sys.executable, "-c", script, "score", task.strange, "--model", model]
    changed = subprocess.run(words, env=environment, capture_output=True, text=True).stderr.strip()
    assert changed == str([True, True, sys.platform == "linux"])


@pytest.mark.cuda
@pytest.mark.parametrize("live", [False, True])
def test_on_a_gpu_the_next_batch_is_launched_before_the_host_waits(task, model, monkeypatch, live):
    scorer, files, events = rlle.Scorer(model, batch_size=4, precision="fp32"), sorted(task.test.glob("red/*")), []
    expected = scorer.score(files)

    def copy_to_host(features):
        events.append("launch")
        return lambda: events.append("wait") or features.cpu()

    monkeypatch.setattr("rlle.inference.backends.pytorch.copy_to_host", copy_to_host)
    rows = [row for rows in scorer.stream([FileItem(str(file), None) for file in files], live=live) for row in rows]
    assert [row.novelty for row in rows] == pytest.approx([row.novelty for row in expected], abs=1e-3)
    assert events == (["launch", "wait"] * 3 if live else ["launch", "launch", "wait", "launch", "wait", "wait"])
