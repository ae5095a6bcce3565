"""Decode the images of a batch on several threads."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rlle.runtime.streams import started_pool

Result = TypeVar("Result")

# Handing work to a thread holds the interpreter's lock, so each task has several images.
_LARGEST_TASK = 16


class DecodingThreads:
    def __init__(self, count: int) -> None:
        self._count = count
        self._pool = started_pool(count, "rlle-decode", threads_each=1)

    def start(self, decode: Callable[[int], Result], rows: Sequence[int]) -> Callable[[], list[Result]]:
        """Call `decode` for each of the `rows` of a batch. The function that is returned waits for the results."""
        size = max(1, min(len(rows) // self._count, _LARGEST_TASK))
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        tasks = [self._pool.submit(list, map(decode, part)) for part in parts]
        return lambda: [result for task in tasks for result in task.result()]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
