"""Nameless files under $TMPDIR. An error about one has no path, so these say which folder is full."""

import math
import os
import shutil
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from rlle.errors import RlleError, first_line, is_disk_full


@contextmanager
def _writing_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise RlleError(
            f"Can't write a temporary file in {gettempdir()}: {first_line(error)}. "
            "Free some space there, or set TMPDIR to a folder on another disk."
        ) from error


def append_whole(content: IO[bytes], file: IO[bytes]) -> None:
    """Write through a buffer that ends here. A lasting one would fail again at each later read, and on closing."""
    with _writing_temporary_files(), open(file.fileno(), "wb", closefd=False) as writer:
        shutil.copyfileobj(content, writer)


def path_for_others(descriptor: int) -> str:
    """Return the path under which a worker process can open a file of this one that has no name. Linux only."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class NamelessFile:
    """A temporary file that threads read and write by position. In a worker process, its pickle is the same file."""

    def __init__(self, path: str | None = None) -> None:
        self._file = open(path, "r+b", buffering=0) if path else TemporaryFile(buffering=0)  # noqa: PTH123, SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamelessFile, (path_for_others(self._file.fileno()),)

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def write(self, start: int, content: IO[bytes]) -> int:
        """Store `content` from `start` on, and return where it ends."""
        with self._lock:
            self._file.seek(start)
            append_whole(content, self._file)
            return self._file.tell()


def temporary_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return a memory-mapped array of zeros. Its file goes when it does."""
    with _writing_temporary_files(), TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # Else a full disk would kill the process at some later write.
            os.posix_fallocate(file.fileno(), 0, math.prod(shape) * np.dtype(dtype).itemsize)
        return np.memmap(file, dtype, "w+", shape=shape)
