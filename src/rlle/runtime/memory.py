"""Share a fixed amount of memory among threads, and give freed memory back to the system."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8  # From malloc.h.
_KEEPING_SETTINGS = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 256 << 20, _TOP_PAD: 64 << 20}
_WORTH_RETURNING = 128_000_000


class _Share(threading.local):
    turns = 0
    size = 0


class MemoryBudget:
    """Makes threads wait until the bytes that they need are free. One that needs more than there is goes alone."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._used = 0
        self._freed = threading.Condition()
        self._share = _Share()
        self._refuses = False

    def refuse_all(self) -> None:
        """Make `take` raise `MemoryError` from now on. This is for a process whose parent holds the real budget."""
        self._refuses = True

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Hold what this thread takes until its outermost turn ends."""
        self._share.turns += 1
        try:
            yield
        finally:
            self._share.turns -= 1
            if not self._share.turns:
                self._release()

    def take(self, size: int) -> None:
        """Wait for memory, inside a turn. It replaces the thread's earlier share, so that no thread waits for itself.

        Args:
            size: The number of bytes.
        """
        if self._refuses:
            raise MemoryError
        self._release()
        with self._freed:
            self._freed.wait_for(lambda: not self._used or self._used + size <= self._size)
            self._used += size
            self._share.size = size

    def _release(self) -> None:
        size = self._share.size
        if not size:
            return
        if size > _WORTH_RETURNING:  # Or each thread would keep as much as it ever needed.
            return_freed_memory()
        with self._freed:
            self._used -= size
            self._share.size = 0
            self._freed.notify_all()


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system at once, so each batch would fault its activations in again.

    Whoever has set a MALLOC_ variable keeps their choice.
    """
    chosen = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if _HAS_GLIBC and not chosen:
        for parameter, value in _KEEPING_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def return_freed_memory() -> None:
    """Hand back the pages that glibc keeps for reuse. Other allocators do so by themselves."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def use_one_heap() -> None:
    """Let all threads share glibc's main heap, the only one that can be handed back whole. Call it first."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)
