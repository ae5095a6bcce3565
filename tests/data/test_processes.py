"""Worker processes give what threads give, keep the same limits, and leave nothing behind."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from helpers import COLOURS, encode, ok, picture, tensors_of
from PIL import Image

from rlle.data.corruptions import CorruptedItem
from rlle.data.images import decoding
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import BytesItem, FileItem, PictureItem
from rlle.data.loading.loader import Loader
from rlle.data.opening import open_source
from rlle.data.repulsion import SAMPLERS, SamplerInputs
from rlle.errors import RlleError
from rlle.finetuning.training import batches as training_batches
from rlle.runtime.shared_arrays import CAN_SHARE_ARRAYS, SharedArrays
from rlle.runtime.temporary import NamelessFile

pytestmark = pytest.mark.skipif(not CAN_SHARE_ARRAYS, reason="worker processes need Linux")


def preprocessing():
    return Preprocessing(size=(24, 24), resize=28, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1))


def load(items, processes, size=5):
    return list(Loader(preprocessing(), 2, processes).batches(items, size))


def assert_same(batches, expected):
    for batch, reference in zip(batches, expected, strict=True):
        assert (batch.paths, batch.errors, batch.sizes) == (reference.paths, reference.errors, reference.sizes)
        np.testing.assert_array_equal(batch.pixels, reference.pixels)


def every_kind_of_source():
    rng = np.random.default_rng(0)
    files = {f"{number}.jpg": encode(picture(COLOURS["red"], rng), "JPEG") for number in range(4)}
    first, second = (picture(COLOURS[name], rng) for name in ("red", "blue"))
    files["pages.tif"] = encode(first, "TIFF", save_all=True, append_images=[second])
    files["cut.jpg"] = files["0.jpg"][:-200]
    Path("folder").mkdir()
    with zipfile.ZipFile("images.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            Path("folder", name).write_bytes(content)
            archive.writestr(name, content)
    for name, mode in (("images.tar", "w"), ("images.tar.gz", "w:gz")):
        with tarfile.open(name, mode) as archive:
            archive.add("folder")
    cells = [{"bytes": content, "path": name} for name, content in files.items()]
    pyarrow.parquet.write_table(pyarrow.table({"image": cells, "site": list("abcdef")}), "images.parquet")
    np.savez("images.npz", images=rng.integers(256, size=(3, 30, 30, 3), dtype=np.uint8))
    Path("table.csv").write_text("path,label,site\nfolder/1.jpg,red,a\nimages.zip#2.jpg,red,b\n")
    names = ["folder", "images.zip", "images.tar", "images.tar.gz", "images.parquet", "images.npz", "table.csv"]
    items = [item for name in names for item in open_source(name)]
    inputs = SamplerInputs(items[7:11], side=24, limit=3, seed=0)
    made = [item for name in ("generated", "noise", "patches") for item in SAMPLERS[name]()(inputs).items]
    others = [CorruptedItem("blurred", None, items[8], "defocus_blur", 2, 32), FileItem("missing.jpg", None)]
    return [*items, *made, *others, *islice(open_source("builtin:digits"), 2)]


def test_processes_decode_every_kind_of_source_as_threads_do(in_processes):
    items = every_kind_of_source()
    assert sum(getattr(item, "page", None) == 1 for item in items) == 5
    batches = load(items, processes=1)  # They are all kept, so no batch's memory may be used for a later one.
    assert sum(in_processes) == len(items)
    assert sum(error is not None for batch in batches for error in batch.errors) == 6
    assert_same(batches, load(items, processes=0))


@pytest.mark.slow
def test_the_parent_keeps_large_images_and_those_that_cannot_travel_and_warns_once(in_processes, monkeypatch, caplog):
    frames = [Image.new("RGB", (30, 30), colour) for colour in ("red", "blue")]
    animation = BytesItem("moving.gif", None, encode(frames[0], "GIF", save_all=True, append_images=frames[1:]))
    large = BytesItem("large.png", None, encode(Image.new("RGB", (2000, 2000), "green")))
    items = [animation, large, animation, animation, animation, PictureItem("in memory", None, frames[1])]
    taken, take = [], decoding.decoding_memory.take
    monkeypatch.setattr(decoding.decoding_memory, "take", lambda size: taken.append(size) or take(size))
    monkeypatch.setattr(logging.getLogger("rlle"), "propagate", True)
    batches = load(items, processes=1, size=2)
    assert in_processes == [1, 2] and len(taken) == 1
    assert caplog.text.count("moving.gif has several frames") == 1
    assert_same(batches, load(items, processes=0, size=2))


def workers_of(pid):
    return [child for child in psutil.Process(pid).children() if "LokyProcess" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_a_worker_that_dies_is_an_error_and_the_others_end(in_processes):
    item = BytesItem("red", None, encode(picture(COLOURS["red"], np.random.default_rng(0))))
    with closing(Loader(preprocessing(), 2, 2).batches(islice(cycle([item]), 100_000), 4)) as batches:
        next(batches)
        workers = workers_of(os.getpid())
        assert len(workers) == 2
        workers[0].kill()
        with pytest.raises(RlleError, match="A process that decodes images has died"):
            list(batches)
    assert not any(worker.is_running() for worker in workers)


def test_threads_go_on_where_processes_cannot_start(in_processes, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError("no semaphores")

    monkeypatch.setattr("loky.ProcessPoolExecutor", refuse)
    monkeypatch.setattr(logging.getLogger("rlle"), "propagate", True)
    items = list(islice(open_source("builtin:digits"), 12))
    assert_same(load(items, processes=1), load(items, processes=0))
    assert caplog.text.count("worker processes can't start here: no semaphores") == 1


def test_shared_memory_is_used_again_only_once_its_array_and_all_views_are_gone():
    arrays = SharedArrays()
    first = arrays.take((2, 3))
    first.address.opened()[:] = 7
    path, view = first.address.path, first.array[1:]
    del first
    second = arrays.take((2, 3))
    assert second.address.path != path and view.tolist() == [[7, 7, 7]]
    del view
    assert arrays.take((1, 3)).address.path == path


def test_the_pickle_of_a_nameless_file_is_the_same_file():
    file = NamelessFile()
    with Path(__file__).open("rb") as content:
        pickle.loads(pickle.dumps(file)).write(2, content)
    assert file.read(0, 5) == b'\0\0"""'


UNGUARDED = """
import itertools, sys
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import FileItem
from rlle.data.loading.loader import Loader
from rlle.data.loading.processes import Remote

print("started", flush=True)
outcomes = Remote.outcomes
def announced(self):
    Remote.outcomes = outcomes
    print("in a worker", flush=True)
    return outcomes(self)
Remote.outcomes = announced
small = Preprocessing(size=(8, 8), resize=8, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1))
try:
    for batch in Loader(small, 1, 1).batches(itertools.repeat(FileItem("red.png", None), 10**8), 64):
        assert not any(batch.errors)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.slow
@pytest.mark.parametrize("end", ["killed", "interrupted"])
def test_an_unguarded_script_runs_once_and_its_workers_end_with_it(end):
    Image.new("RGB", (8, 8), "red").save("red.png")
    Path("script.py").write_text(UNGUARDED)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "script.py"], start_new_session=True, **pipes) as script:
        assert [script.stdout.readline() for _ in range(2)] == ["started\n", "in a worker\n"]
        (worker,) = workers_of(script.pid)
        assert not any("/dev/shm" in each.path and each.size > 1 << 20 for each in worker.memory_maps())
        if end == "killed":
            script.kill()
        else:
            os.killpg(script.pid, signal.SIGINT)  # As a terminal does.
        out, err = script.communicate(timeout=60)  # The worker holds both pipes for as long as it lives.
    time.sleep(0.1)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE
    assert end == "killed" or (out, err) == ("interrupted\n", "")


@pytest.mark.slow
@pytest.mark.cuda
def test_streamed_joint_training_and_scoring_are_the_same_in_processes(task, monkeypatch, request):
    monkeypatch.setattr(training_batches, "room_on", lambda _: 0)

    def job(name):
        monkeypatch.setenv("RLLE_CACHE", f"cache-{name}")
        ok(*task.finetune, "--repulsion", "generated", "--mode", "joint", "--epochs", 1, "--workers", 2, "-o", name)
        return ok("score", task.test, "--model", name, "--batch-size", 8, "--workers", 2).rows

    on_threads = job("threads")
    decoded = request.getfixturevalue("in_processes")
    assert job("processes") == on_threads
    assert decoded.count(48) == 5 and decoded[-5:] == [8, 8, 8, 8, 4]
    expected = tensors_of("threads")
    assert all(tensor.equal(expected[name]) for name, tensor in tensors_of("processes").items())
