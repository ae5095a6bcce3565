"""Gather the images of concurrent requests into batches, and run those in inference streams as `score` does."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from rlle.data.items import Item
from rlle.inference.rows import Score
from rlle.inference.scorer import Scorer
from rlle.runtime.streams import map_in_streams, stream_count

_LONGEST_PAUSE_SECONDS = 0.02

_Job = tuple[Item, Future[Score]]


class Batcher:
    """Scores images in order of arrival. An idle model starts at once, and what arrives meanwhile is the next batch.

    Clients often send again as soon as they are answered. Starting on the first to return would split full batches
    into slower, partial ones, so after a batch there is a short pause in which as many images are expected back.
    """

    def __init__(self, scorer: Scorer, on_batch: Callable[[list[Score]], None]) -> None:
        self._scorer, self._on_batch = scorer, on_batch
        self.batch_size = scorer.compute.batch_size_at(scorer.checkpoint.classifier.preprocessing.size)
        self._streams = stream_count(scorer.compute.device)
        self._splits_cores = self._streams > 1 and scorer.compute.device.type == "cpu"
        self._changed = threading.Condition()
        self._waiting: deque[_Job] = deque()
        self._free_streams, self._closed = self._streams, False
        self._expected, self._pause_ends = 0, 0.0

    def submit(self, items: Sequence[Item]) -> list[Future[Score]]:
        jobs: list[_Job] = [(item, Future()) for item in items]
        with self._changed:
            self._waiting.extend(jobs)
            self._changed.notify_all()
        return [future for _, future in jobs]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Work inside the block. There is one worker for each stream, and one with the threads of all streams."""
        with ThreadPoolExecutor(2, "rlle-serve") as pool:
            try:
                pool.submit(self._work, self._streams)
                if self._streams > 1:
                    pool.submit(list, map_in_streams(self._work, [1] * self._streams, self._streams))
                yield
            finally:
                with self._changed:
                    self._closed = True
                    self._changed.notify_all()

    def _work(self, streams: int) -> None:
        while jobs := self._take(streams):
            started = time.monotonic()
            jobs = [job for job in jobs if job[1].set_running_or_notify_cancel()]
            outcomes = self._score([item for item, _ in jobs])
            self._release(streams, len(jobs), time.monotonic() - started)
            for (_, future), outcome in zip(jobs, outcomes, strict=True):
                if isinstance(outcome, Score):
                    future.set_result(outcome)
                else:
                    future.set_exception(outcome)

    def _take(self, streams: int) -> list[_Job]:
        """Wait for a batch that suits a worker with the threads of this many streams. Return none once closed."""
        with self._changed:
            while not self._closed:
                pause = self._pause_ends - time.monotonic()
                coming = max(len(self._waiting), self._expected if pause > 0 else 0)
                size = min(coming, self.batch_size)
                # On a CPU, a lone batch is faster on all the threads.
                is_lone = self._splits_cores and self._free_streams == self._streams and coming == size
                if (
                    0 < size <= len(self._waiting)
                    and streams == (self._streams if is_lone else 1) <= self._free_streams
                ):
                    self._free_streams, self._expected = self._free_streams - streams, coming - size
                    self._changed.notify_all()
                    return [self._waiting.popleft() for _ in range(size)]
                self._changed.wait(pause if pause > 0 else None)
        return []

    def _release(self, streams: int, answered: int, seconds: float) -> None:
        with self._changed:
            now = time.monotonic()
            self._expected = max(len(self._waiting), self._expected if now < self._pause_ends else 0) + answered
            self._pause_ends = now + min(seconds / 2, _LONGEST_PAUSE_SECONDS)
            self._free_streams += streams
            self._changed.notify_all()

    def _score(self, items: list[Item]) -> Sequence[Score | Exception]:
        try:
            # `live` keeps the batch on this thread.
            rows = [row for batch in self._scorer.stream(items, live=True) for row in batch]
            self._on_batch(rows)
        except Exception as error:  # Such as no memory for one huge image, which must not fail the other requests.
            return [error] if len(items) == 1 else [each for item in items for each in self._score([item])]
        return rows
