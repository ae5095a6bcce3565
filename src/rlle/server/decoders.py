"""Decode uploads ahead of the model, in lanes by their size, so that a small image never waits for a huge one."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from rlle.data.images.footprint import MAX_MEMORY, Footprint
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import BrokenItem, BytesItem
from rlle.data.loading.batches import LoadedItem, load_item
from rlle.errors import UnreadableImageError
from rlle.runtime.memory import MemoryBudget
from rlle.runtime.streams import thread_count
from rlle.server.turns import Turns
from rlle.server.uploads import why_unreadable

# An everyday photo, which takes some hundredths of a second.
_SMALL_MEMORY = 24_000_000
_SMALL_PIXELS = 25_000_000
# What all the images in a lane may take together. The third lane has one image at a time.
_SMALL_LANE_MEMORY = 96_000_000
_MEDIUM_LANE_MEMORY = 180_000_000
_LARGE_LANE_MEMORY = 700_000_000
# A higher --max-pixels gives the third lane this much for each pixel.
_BYTES_A_PIXEL = 7
# Some decoders copy the file to read its header.
_HEADER_COPIES = 3


@dataclass(frozen=True)
class _Job:
    owner: Hashable
    item: BytesItem
    preprocessing: Preprocessing
    result: Future[LoadedItem]


class _Lane:
    """Threads that share some memory, and take the jobs of each request in turn."""

    def __init__(self, threads: int, memory: int) -> None:
        self._budget = MemoryBudget(memory)
        self._pool = ThreadPoolExecutor(threads, "rlle-serve-decode", initializer=thread_count)
        self._waiting: Turns[tuple[Callable[[_Job], None], _Job, int]] = Turns()
        self._lock = threading.Lock()

    def add(self, step: Callable[[_Job], None], job: _Job, memory: int) -> None:
        with self._lock:
            self._waiting.add(job.owner, [(step, job, memory)])
        self._pool.submit(self._run_next)

    def drop(self, owner: Hashable) -> None:
        with self._lock:
            self._waiting.drop(owner)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _run_next(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            step, job, memory = self._waiting.pop()
        try:
            with self._budget.turn():
                self._budget.take(memory)
                if not job.result.cancelled():
                    step(job)
        except Exception as error:  # Such as no memory for one image, which must fail only its own request.
            with suppress(InvalidStateError):  # The request has ended.
                job.result.set_exception(error)


class Decoders:
    """An image's header is read in the lane of the small ones, and decides in which lane it is decoded."""

    def __init__(self, workers: int, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._max_memory = min(max(_LARGE_LANE_MEMORY, _BYTES_A_PIXEL * max_pixels), MAX_MEMORY)
        self._small = _Lane(workers, _SMALL_LANE_MEMORY)
        self._medium = _Lane(workers, _MEDIUM_LANE_MEMORY)
        self._large = _Lane(1, self._max_memory)
        self._lanes = (self._small, self._medium, self._large)

    def submit(self, owner: Hashable, item: BytesItem, preprocessing: Preprocessing) -> Future[LoadedItem]:
        """Start to decode an image. One that is unreadable or too large gives an item with that error.

        Args:
            owner: Stands for its request. Requests take turns.
            item: The upload.
            preprocessing: That of the model which will get it.
        """
        job = _Job(owner, item, preprocessing, Future())
        self._small.add(self._sort, job, _HEADER_COPIES * len(item.data))
        return job.result

    def drop(self, owner: Hashable) -> None:
        """Forget the waiting images of a request that has ended."""
        for lane in self._lanes:
            lane.drop(owner)

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def _sort(self, job: _Job) -> None:
        try:
            footprint = job.item.footprint(job.preprocessing.decoding())
            footprint.check(self._max_pixels, self._max_memory)
        except UnreadableImageError as error:
            broken = BrokenItem(job.item.path, None, why_unreadable(job.item.data, error))
            job.result.set_result(load_item(broken, job.preprocessing))
        else:
            self._lane_for(footprint).add(_decode, job, footprint.memory)

    def _lane_for(self, footprint: Footprint) -> _Lane:
        if footprint.memory <= _SMALL_MEMORY and footprint.pixels <= _SMALL_PIXELS:
            return self._small
        return self._medium if footprint.memory <= _MEDIUM_LANE_MEMORY else self._large


def _decode(job: _Job) -> None:
    job.result.set_result(load_item(job.item, job.preprocessing))
