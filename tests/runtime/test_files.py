import errno
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
from helpers import encode, ok, run
from PIL import Image

from rlle.data.opening import open_source
from rlle.errors import InputError
from rlle.runtime.device import choose_compute
from rlle.runtime.files import atomic_write, cache_folder, read_text
from rlle.settings import RuntimeSettings


def read(data, limit=1 << 20):
    Path("text").write_bytes(data)
    return read_text(Path("text"), kind="table", limit=limit)


LABELS = {
    "cp1251": ["кошка", "собака", "птица"],
    "cp1252": ["Käfer", "Möwe", "Bär"],
    "cp1250": ["żółw", "kot", "pająk"],
    "cp1253": ["γάτα", "σκύλος", "πουλί"],
    "gbk": ["合格", "划痕", "裂纹"],
}


def table_of(labels):
    return "path,label\n" + "".join(f"images/{number}.jpg,{label}\n" for number, label in enumerate(labels * 2))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_unicode_is_read_without_a_warning(encoding, caplog):
    for text in map(table_of, [["cat"], *LABELS.values()]):
        assert read(text.encode(encoding)) == text and not caplog.text


@pytest.mark.parametrize("encoding", LABELS)
def test_a_legacy_encoding_is_read_with_a_warning_that_shows_the_words(encoding, caplog):
    text = table_of(LABELS[encoding])
    assert read(text.encode(encoding)) == text
    assert f"gives {', '.join(name for name in LABELS[encoding] if not name.isascii())}. If that" in caplog.text


def test_line_endings_become_newlines_and_binary_or_long_files_are_refused():
    assert read(b"a\r\nb\rc\n") == "a\nb\nc\n"
    assert read(b"") == read(b"\xef\xbb\xbf") == ""
    assert len(read(b"a" * (1 << 20))) == 1 << 20
    with pytest.raises(InputError, match="over 1 MiB"):
        read(b"a" * ((1 << 20) + 1))
    with pytest.raises(InputError, match="not a text file"):
        read(encode(Image.new("RGB", (9, 9))))
    with pytest.raises(InputError, match="cut short"):
        read(table_of(["кошка"]).encode()[:-2])


def test_a_file_over_the_limit_is_refused_by_its_size_and_a_device_at_the_limit():
    with Path("labels.csv").open("wb") as file:
        file.truncate((1 << 30) + 1)  # Sparse, so it takes no room.
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over 1024 MiB, the limit for a label table"):
            open_source("labels.csv")
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(InputError, match="over 1 MiB"):
        read_text(Path("/dev/zero"), kind="table", limit=1 << 20)


def test_one_late_accent_decides_the_encoding(caplog):
    text = "1.jpg,cat\n" * 50_000 + "2.jpg,café\n"
    assert read(text.encode()) == text and not caplog.text
    assert read(text.encode("cp1252")) == text and "gives café." in caplog.text


def test_where_the_cache_is(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("RLLE_CACHE", "")
    assert cache_folder() == Path("/home/me/.cache/rlle")
    monkeypatch.setenv("XDG_CACHE_HOME", "/fast")
    assert cache_folder() == Path("/fast/rlle")
    monkeypatch.setenv("RLLE_CACHE", "~/mine")
    assert cache_folder() == Path("/home/me/mine")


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
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_60", "sm_75", "sm_90"])
    compute = choose_compute(RuntimeSettings())
    assert (compute.device.type, compute.precision) == ("cuda", precision)


def test_mps_is_preferred_to_the_cpu_and_a_cpu_uses_bfloat16_only_natively(monkeypatch):
    assert choose_compute(RuntimeSettings()).precision == "fp32"
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert choose_compute(RuntimeSettings()).precision == "bf16"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_compute(RuntimeSettings()).device.type == "mps"
