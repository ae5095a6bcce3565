"""Arrays that a worker process fills and its parent reads, on Linux.

They are nameless files in memory. So they don't count against `/dev/shm`, of which Docker gives 64 MB, and none
outlives the processes.
"""

import math
import mmap
import os
import weakref
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from rlle.runtime.temporary import path_for_others

CAN_SHARE_ARRAYS = hasattr(os, "memfd_create")


@dataclass(frozen=True)
class Address:
    """How another process finds an array."""

    path: str
    shape: tuple[int, ...]

    def opened(self) -> np.ndarray:
        return np.frombuffer(_mapped(self.path), np.uint8, math.prod(self.shape)).reshape(self.shape)


@dataclass(frozen=True)
class SharedArray:
    array: np.ndarray  # uint8
    address: Address


class _Block:
    def __init__(self, size: int) -> None:
        descriptor = os.memfd_create("rlle-pixels")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.memory = mmap.mmap(descriptor, size)
        self.path = path_for_others(descriptor)


class SharedArrays:
    """Lends arrays to one thread. An array's memory is used again once nothing refers to it, or to a view of it."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []  # All stay open, so that no path comes to mean another block.
        self._free: list[_Block] = []

    def take(self, shape: tuple[int, ...]) -> SharedArray:
        size = math.prod(shape)
        block = next((block for block in self._free if len(block.memory) >= size), None)
        if block:
            self._free.remove(block)
        else:
            block = _Block(size)
            self._blocks.append(block)
        flat = np.frombuffer(block.memory, np.uint8, size)
        weakref.finalize(flat, self._free.append, block)
        return SharedArray(flat.reshape(shape), Address(block.path, shape))


@cache
def _mapped(path: str) -> mmap.mmap:
    with Path(path).open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)
