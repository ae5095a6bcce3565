"""Run an iterator on a thread of its own, a few values ahead of their use."""

import queue
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True)
class _End:
    failure: BaseException | None = None


class ReadAhead(Iterator[Value]):
    """Yields the same values, and then raises whatever ended them. The thread may be left waiting for a pipe."""

    def __init__(self, values: Iterable[Value], depth: int) -> None:
        self._ready: queue.SimpleQueue[Value | _End] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth - 1)  # The thread holds one more, before it waits for room.
        self._closed = False
        threading.Thread(target=self._read, args=(values,), name="rlle-read-ahead", daemon=True).start()

    def __next__(self) -> Value:
        return self.next(timeout=None)

    def next(self, timeout: float | None) -> Value:
        """Like `next`, but raise `queue.Empty` if no value has come after `timeout` seconds."""
        entry = self._ready.get(timeout=timeout)
        if isinstance(entry, _End):
            self._ready.put(_End())
            raise entry.failure or StopIteration
        self._room.release()
        return entry

    def close(self) -> None:
        """End the thread, and wake whoever waits for it."""
        self._closed = True
        self._room.release()
        self._ready.put(_End())

    def _read(self, values: Iterable[Value]) -> None:
        try:
            for value in values:
                self._ready.put(value)
                self._room.acquire()
                if self._closed:
                    return
        except BaseException as failure:
            self._ready.put(_End(failure))
        else:
            self._ready.put(_End())
