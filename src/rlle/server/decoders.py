"""Decode uploads ahead of the model, in lanes by their size, so that a small image never waits for a huge one."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from rlle.data.images.footprint import MAX_MEMORY, Footprint
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import BrokenItem, BytesItem, Item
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
    def __init__(self, threads: int, memory: int) -> None:
        self.budget = MemoryBudget(memory)
        self._pool = ThreadPoolExecutor(threads, "rlle-serve-decode", initializer=thread_count)
        self._waiting: Turns[tuple[_Job, Callable[[_Job], Item | None]]] = Turns()
        self._lock = threading.Lock()

    def add(self, job: _Job, admit: Callable[[_Job], Item | None]) -> None:
        """Queue a job. In its turn, `admit` returns what to load, or None if it has passed the job on."""
        with self._lock:
            self._waiting.add(job.owner, [(job, admit)])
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
            job, admit = self._waiting.pop()
        try:
            with self.budget.turn():
                item = None if job.result.cancelled() else admit(job)
                if item is not None and job.result.set_running_or_notify_cancel():
                    job.result.set_result(load_item(item, job.preprocessing))
        except Exception as error:  # Such as no memory for one image, which must fail only its own request.
            if job.result.running() or job.result.set_running_or_notify_cancel():
                job.result.set_exception(error)


class Decoders:
    """Every image starts in the lane of the small ones, where its header decides whether it moves on."""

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
        self._small.add(job, self._sort)
        return job.result

    def drop(self, owner: Hashable) -> None:
        """Forget the waiting images of a request that has ended."""
        for lane in self._lanes:
            lane.drop(owner)

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def _sort(self, job: _Job) -> Item | None:
        data = job.item.data
        self._small.budget.take(_HEADER_COPIES * len(data))
        try:
            footprint = job.item.footprint(job.preprocessing.decoding())
            footprint.check(self._max_pixels, self._max_memory)
        except UnreadableImageError as error:
            return BrokenItem(job.item.path, None, why_unreadable(data, error))
        lane = self._lane_for(footprint)

        def admit(job: _Job) -> Item:
            lane.budget.take(footprint.memory)
            return job.item

        if lane is self._small:
            return admit(job)
        lane.add(job, admit)
        return None

    def _lane_for(self, footprint: Footprint) -> _Lane:
        if footprint.memory <= _SMALL_MEMORY and footprint.pixels <= _SMALL_PIXELS:
            return self._small
        return self._medium if footprint.memory <= _MEDIUM_LANE_MEMORY else self._large
