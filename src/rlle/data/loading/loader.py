"""Decode the next batches while the model works on the one before."""

import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import Item
from rlle.data.loading.batches import Batch, LoadedItem, Outcome, crop_into, empty_pixels
from rlle.data.loading.processes import DecodingProcesses, Remote
from rlle.data.loading.threads import DecodingThreads
from rlle.runtime.device import Compute
from rlle.runtime.read_ahead import ReadAhead
from rlle.runtime.streams import thread_count

# Threads finish a shorter job before worker processes could start.
LEAST_IMAGES_FOR_PROCESSES = 2000

_BATCHES_AHEAD = 2
_MOST_BYTES_AHEAD = 512 << 20
_PAUSE_SECONDS = 0.2

# Waits for a batch that is being decoded.
_Pending = Callable[[], Batch]


@dataclass(frozen=True)
class Loader:
    preprocessing: Preprocessing
    workers: int
    """How many images are decoded at once."""
    processes: int = 0
    """How many worker processes share that work in a large job. Threads do it until they have started."""

    @classmethod
    def of(cls, preprocessing: Preprocessing, compute: Compute) -> "Loader":
        return cls(preprocessing, compute.workers, compute.processes)

    def batches(self, items: Iterable[Item], size: int, *, live: bool = False) -> Generator[Batch, None, None]:
        """Yield every item exactly once, in order.

        Args:
            items: The images. If they fail, the batches before the failure still come.
            size: How many images a full batch has.
            live: The items arrive over time, and a pause among them ends the batch early.
        """
        if isinstance(items, list) and (len(items) == 1 or all(isinstance(item, LoadedItem) for item in items)):
            yield from map(self._decoded_here, _lists_of(items, size))  # Threads would only add their start.
            return
        length = len(items) if isinstance(items, Sized) else None
        with ExitStack() as stack:
            threads = stack.enter_context(closing(DecodingThreads(min(self.workers, length or self.workers))))
            processes = stack.enter_context(
                closing(DecodingProcesses(self.preprocessing, self.workers, self.processes))
            )
            lists = _lists_of(items, size)
            if live and length is None:
                lists = _lists_between_pauses(stack.enter_context(closing(ReadAhead(items, size))), size)
            started = self._started(lists, length or 0, threads, processes)
            for pending in stack.enter_context(closing(ReadAhead(started, self._depth(size)))):
                yield pending()

    def _started(
        self, lists: Iterable[list[Item]], length: int, threads: DecodingThreads, processes: DecodingProcesses
    ) -> Iterator[_Pending]:
        """Hand each list to the decoders. `length` is the number of items, as far as that is known."""
        seen = 0
        for items in lists:
            seen += len(items)
            if self.processes and max(seen, length) >= LEAST_IMAGES_FOR_PROCESSES:
                processes.launch()
            remote = processes.start(items)
            yield partial(self._finished, items, remote, threads) if remote else self._on_threads(items, threads)

    def _decoded_here(self, items: list[Item]) -> Batch:
        thread_count()  # Resizing may be this thread's first use of torch.
        pixels = empty_pixels(len(items), self.preprocessing)
        return Batch.of(items, list(map(self._decoder(items, pixels), range(len(items)))), pixels)

    def _on_threads(self, items: list[Item], threads: DecodingThreads) -> _Pending:
        pixels = empty_pixels(len(items), self.preprocessing)
        outcomes = threads.start(self._decoder(items, pixels), range(len(items)))
        return lambda: Batch.of(items, outcomes(), pixels)

    def _finished(self, items: list[Item], remote: Remote, threads: DecodingThreads) -> Batch:
        """Wait for a worker process, and decode here what it left undone."""
        outcomes = remote.outcomes()
        left = [row for row in range(len(items)) if row not in outcomes]
        outcomes |= zip(left, threads.start(self._decoder(items, remote.pixels), left)(), strict=True)
        return Batch.of(items, [outcomes[row] for row in range(len(items))], remote.pixels)

    def _decoder(self, items: list[Item], pixels: np.ndarray) -> Callable[[int], Outcome]:
        decoding = self.preprocessing.decoding()
        return lambda row: crop_into(pixels[row], items[row], self.preprocessing, decoding)

    def _depth(self, size: int) -> int:
        """Return how many batches to have under way: enough to keep every decoder busy."""
        height, width = self.preprocessing.size
        wanted = max(2 * self.processes, self.workers // size)
        return max(_BATCHES_AHEAD, min(wanted, _MOST_BYTES_AHEAD // (size * height * width * 3)))


def _lists_of(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    waiting: list[Item] = []
    try:
        for item in items:
            waiting.append(item)
            if len(waiting) == size:
                yield waiting
                waiting = []
    except Exception:
        if waiting:
            yield waiting
        raise
    if waiting:
        yield waiting


def _lists_between_pauses(items: ReadAhead[Item], size: int) -> Iterator[list[Item]]:
    def until_a_pause(first: Item) -> Iterator[Item]:
        yield first
        while True:
            try:
                yield items.next(timeout=_PAUSE_SECONDS)
            except (queue.Empty, StopIteration):
                return

    for first in items:
        yield from _lists_of(until_a_pause(first), size)
