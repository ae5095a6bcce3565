import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ok, run

from rlle.config import RuntimeSettings
from rlle.runtime.device import choose_compute
from rlle.runtime.files import atomic_write


def test_an_interrupted_write_changes_nothing():
    Path("file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(Path("file"), backup=True) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("file", "old")]


def test_a_link_and_the_permissions_survive_a_write():
    Path("file").write_text("old")
    Path("file").chmod(0o640)
    Path("link").symlink_to("file")
    with atomic_write(Path("link")) as file:
        file.write(b"new")
    assert Path("link").is_symlink()
    assert (Path("file").read_text(), Path("file").stat().st_mode & 0o777) == ("new", 0o640)


def test_a_named_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    with atomic_write(Path("pipe")) as file:
        file.write(b"through")
    assert os.read(reader, 100) == b"through" and Path("pipe").is_fifo()
    os.close(reader)


def test_a_full_disk_damages_no_output(task, model, monkeypatch):
    shutil.copy(model, "rlle.safetensors")
    Path("out").write_text("old")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for command in (task.finetune, ["score", task.test, "-o", "out"], ["evaluate", "--data", task.test, "-o", "out"]):
        assert "error: No space left on device. Free some space" in run(*command, expect=4).err
    assert sorted(path.name for path in Path().iterdir()) == ["out", "rlle.safetensors"]
    assert (Path("out").read_text(), Path("rlle.safetensors").read_bytes()) == ("old", model.read_bytes())


def test_missing_folders_of_an_output_are_made(task):
    ok("attach", *task.backbone, "-o", "new/deeper/model.safetensors")
    assert [path.name for path in Path("new/deeper").iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(("capability", "precision"), [((9, 0), "bf16"), ((7, 5), "fp16"), ((6, 1), "fp32")])
def test_a_gpu_is_preferred_at_its_native_precision(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    compute = choose_compute(RuntimeSettings())
    assert (compute.device.type, compute.precision) == ("cuda", precision)


def test_mps_is_preferred_to_the_cpu_and_a_cpu_uses_bfloat16_only_natively(monkeypatch):
    assert choose_compute(RuntimeSettings()).precision == "fp32"
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert choose_compute(RuntimeSettings()).precision == "bf16"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_compute(RuntimeSettings()).device.type == "mps"
