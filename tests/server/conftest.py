import shutil
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import ok
from server_helpers import served

from rlle.inference.backends.pytorch import TorchBackend


@pytest.fixture
def serve(model):
    return partial(served, model=model)


@pytest.fixture
def backbone(monkeypatch):
    """Records the size of each pass and its threads, and holds it while `free` is cleared."""
    watch, forward = SimpleNamespace(passes=[], free=threading.Event()), TorchBackend.launch

    def watched(self, pixels, *rest):
        watch.passes.append((len(pixels), torch.get_num_threads()))
        assert watch.free.wait(60)
        return forward(self, pixels, *rest)

    monkeypatch.setattr(TorchBackend, "launch", watched)
    watch.free.set()
    return watch


@pytest.fixture(scope="module")
def files(task):
    return [*sorted(task.test.glob("*/*.png")), *sorted(task.strange.iterdir())]


@pytest.fixture(scope="session")
def other_model(task, tmp_path_factory):
    """A model that calls `task`'s classes by other names, and takes another size of input. Read-only."""
    root = tmp_path_factory.mktemp("other")
    for folder in task.train.iterdir():
        shutil.copytree(folder, root / "data" / f"other {folder.name}")
    path = root / "other.safetensors"
    ok(*task.without_data, "--data", root / "data", "--image-size", 24, "--device", "cpu", "-o", path)
    return path
