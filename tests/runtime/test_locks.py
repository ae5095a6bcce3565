import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rlle.runtime.locks import sole_writer


def test_writers_take_turns_even_through_a_link_and_leave_no_file():
    Path("model").write_text("0")
    Path("link").symlink_to("model")
    ready = threading.Barrier(4)

    def add_five(name):
        ready.wait()
        for _ in range(5):
            with sole_writer(Path(name)):
                count = int(Path(name).read_text())
                time.sleep(0.002)
                Path(name).write_text(str(count + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_five, ["model", "link"] * 2))
    assert Path("model").read_text() == "20"
    assert sorted(path.name for path in Path().iterdir()) == ["link", "model"]


def test_any_account_may_open_the_lock_whatever_the_umask():
    pytest.importorskip("fcntl")
    umask = os.umask(0o077)
    try:
        with sole_writer(Path("model")):
            assert Path(".model.lock").stat().st_mode & 0o777 == 0o666
    finally:
        os.umask(umask)


def test_a_file_system_without_locks_can_be_written_to(monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with sole_writer(Path("model")):
        Path("model").write_text("written")
    assert "has no locks" in caplog.text and list(Path().iterdir()) == [Path("model")]
