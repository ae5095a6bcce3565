"""Gather the decoded images of concurrent requests into batches, and run those in inference streams as `score` does."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from rlle.data.items import ArrayItem
from rlle.data.loading.batches import LoadedItem, load_item
from rlle.inference.explanation import Explanation
from rlle.inference.rows import Score
from rlle.inference.scorer import Scorer
from rlle.runtime.streams import map_in_streams, stream_count
from rlle.server.monitoring import noise_image
from rlle.server.turns import Turns

_LONGEST_PAUSE_SECONDS = 0.02
_LONGEST_PATIENCE_SECONDS = 0.2

Answer = tuple[Score, Explanation | None]


@dataclass(frozen=True)
class _Job:
    item: LoadedItem
    explain: bool
    answer: Future[Answer]


class Batcher:
    """An idle model starts at once, and what arrives meanwhile is the next batch. Requests take turns to fill it.

    Clients often send again as soon as they are answered. Starting on the first to return would split full batches
    into slower, partial ones, so after a batch there is a short pause in which as many images are expected back.
    Those that have come and are being decoded are awaited a little longer.
    """

    def __init__(self, scorer: Scorer, on_batch: Callable[[list[Score]], None]) -> None:
        self.batch_size = scorer.compute.batch_size_at(scorer.checkpoint.classifier.preprocessing.size)
        self.streams = stream_count(scorer.compute.device)
        self._scorer = scorer
        self._on_batch = on_batch
        self._splits_cores = self.streams > 1 and scorer.compute.device.type == "cpu"
        self._pool = ThreadPoolExecutor(2, "rlle-serve")
        self._changed = threading.Condition()
        self._waiting: Turns[_Job] = Turns()
        self._free_streams = self.streams
        self._closed = False
        self._expected = 0
        self._pause_ends = 0.0
        self._decoding: dict[Hashable, int] = {}
        self._patience_ends = 0.0

    def warm_up(self) -> None:
        """Run the kinds of batch for which a CPU packs the weights anew, which takes time and memory for good."""
        if self._scorer.compute.device.type != "cpu":
            return
        image = load_item(ArrayItem("", None, noise_image()), self._scorer.checkpoint.classifier.preprocessing)

        def run(size: int) -> None:
            list(self._scorer.stream([image] * size, live=True))

        run(self.batch_size)
        if self.streams > 1:
            list(map_in_streams(run, [1, self.batch_size], self.streams))

    def start(self) -> None:
        """Start one worker for each stream, and one with the threads of all streams."""
        self._pool.submit(self._work, self.streams)
        if self.streams > 1:
            self._pool.submit(list, map_in_streams(self._work, [1] * self.streams, self.streams))

    def close(self) -> None:
        """End the workers, once their running batches are done."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._pool.shutdown()

    def announce(self, owner: Hashable, count: int) -> None:
        """Say that a request's next images are being decoded.

        Args:
            owner: Stands for the request.
            count: How many they are.
        """
        with self._changed:
            self._decoding[owner] = count

    def submit(self, owner: Hashable, items: Sequence[LoadedItem], *, explain: bool) -> list[Future[Answer]]:
        """Queue images for the model.

        Args:
            owner: Stands for their request.
            items: The decoded images.
            explain: Whether their answers need explanations.
        """
        jobs = [_Job(item, explain, Future()) for item in items]
        with self._changed:
            self._decoding.pop(owner, None)
            self._waiting.add(owner, jobs)
            self._changed.notify_all()
        return [job.answer for job in jobs]

    def drop(self, owner: Hashable) -> None:
        """Forget the waiting images of a request that has ended."""
        with self._changed:
            self._waiting.drop(owner)
            if self._decoding.pop(owner, None):
                self._changed.notify_all()

    def _work(self, streams: int) -> None:
        while self._work_once(streams):
            pass

    def _work_once(self, streams: int) -> bool:
        """Score one batch, and return False once closed. Returning frees its uploads before the next wait."""
        taken = self._take(streams)
        if not taken:
            return False
        started = time.monotonic()
        jobs = [job for job in taken if job.answer.set_running_or_notify_cancel()]
        outcomes = self._score(jobs) if jobs else []
        self._release(streams, len(jobs), time.monotonic() - started)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, Exception):
                job.answer.set_exception(outcome)
            else:
                job.answer.set_result(outcome)
        return True

    def _take(self, streams: int) -> list[_Job]:
        """Wait for a batch that suits a worker with the threads of this many streams. Return none once closed."""
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                decoding = sum(self._decoding.values()) if now < self._patience_ends else 0
                coming = max(len(self._waiting) + decoding, self._expected if now < self._pause_ends else 0)
                size = min(coming, self.batch_size)
                # On a CPU, a lone batch is faster on all the threads.
                is_lone = self._splits_cores and self._free_streams == self.streams and coming == size
                suits = streams == (self.streams if is_lone else 1)
                if suits and streams <= self._free_streams and 0 < size <= len(self._waiting):
                    self._free_streams -= streams
                    self._expected = coming - size
                    self._changed.notify_all()
                    return [self._waiting.pop() for _ in range(size)]
                waits = [end - now for end in (self._pause_ends, self._patience_ends) if end > now]
                self._changed.wait(min(waits, default=None))
        return []

    def _release(self, streams: int, answered: int, seconds: float) -> None:
        with self._changed:
            now = time.monotonic()
            self._expected = max(len(self._waiting), self._expected if now < self._pause_ends else 0) + answered
            self._pause_ends = now + min(seconds / 2, _LONGEST_PAUSE_SECONDS)
            self._patience_ends = now + min(seconds / 2, _LONGEST_PATIENCE_SECONDS)
            self._free_streams += streams
            self._changed.notify_all()

    def _score(self, jobs: list[_Job]) -> Sequence[Answer | Exception]:
        items = [job.item for job in jobs]
        answers: list[Answer]
        try:
            # `live` keeps the batch on this thread.
            if any(job.explain for job in jobs):
                answers = [answer for batch in self._scorer.explained(items, live=True) for answer in batch]
            else:
                answers = [(row, None) for batch in self._scorer.stream(items, live=True) for row in batch]
            self._on_batch([row for row, _ in answers])
        except Exception as error:  # A failure on one image must not fail the other requests.
            return [error] if len(jobs) == 1 else [each for job in jobs for each in self._score([job])]
        return answers
