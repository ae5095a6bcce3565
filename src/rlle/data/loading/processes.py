"""Decode whole batches in worker processes, so that the process that launches kernels keeps its interpreter's lock.

The pool is loky's. Unlike those of `multiprocessing`, it neither forks nor runs the user's script again.
"""

import pickle
import signal
import threading
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass
from typing import Any

import loky
import numpy as np

from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import Item
from rlle.data.loading import worker
from rlle.data.loading.batches import Outcome
from rlle.errors import RlleError, first_line
from rlle.runtime.events import log
from rlle.runtime.shared_arrays import SharedArrays

# Items that carry more than this, such as huge arrays, are not worth copying to another process.
_MOST_BYTES_SENT = 64 << 20
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e12",  # loky would take the shared arrays for a leak, and replace the worker.
}


@dataclass(frozen=True)
class Remote:
    """A batch that a worker process is decoding."""

    pixels: np.ndarray  # uint8 [items, height, width, 3], in shared memory
    _answer: Future[worker.Answer]
    _preprocessing: Preprocessing

    def outcomes(self) -> dict[int, Outcome]:
        """Wait, and return the outcomes by row. A row that is missing is left to this process."""
        try:
            answer = self._answer.result()
        except BrokenExecutor as error:
            raise _worker_died() from error
        decoding = self._preprocessing.decoding()
        for topic, message in answer.warnings.items():
            decoding.warn_once(topic, message)
        return answer.outcomes


class DecodingProcesses:
    """Nothing starts before `launch`. One thread may `start` batches while another closes the pool."""

    def __init__(self, preprocessing: Preprocessing, workers: int, count: int) -> None:
        self._preprocessing = preprocessing
        self._workers = workers
        self._count = count
        self._arrays = SharedArrays()
        self._pool: Any = None
        self._first_answer: Future[None] | None = None
        self._may_launch = True
        self._lock = threading.Lock()

    def launch(self) -> None:
        """Start the workers, unless that was done before. They take a few seconds to import torch."""
        with self._lock:
            if not self._may_launch:
                return
            self._may_launch = False
            try:
                self._launch()
            except Exception as error:  # Such as no semaphores, a limit on processes, or a parent that is a daemon.
                _warn_of_threads(error)

    def _launch(self) -> None:
        threads = -(self._workers // -self._count)
        setup = worker.Setup.of_this_process(self._preprocessing, threads)
        # A process inherits its starter's blocked signals. So Ctrl-C reaches this one alone, which ends the others.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._pool = loky.ProcessPoolExecutor(
                self._count,
                context=loky.backend.get_context("loky"),
                initializer=worker.prepare,
                initargs=(setup,),
                env=_ENVIRONMENT,
            )
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # Starting loky's own helper unblocks it.
            self._first_answer = self._pool.submit(worker.check_access, self._arrays.take((1,)).address)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def start(self, items: list[Item]) -> Remote | None:
        """Hand the items to a worker. Return None if none is ready yet, or if the items can't leave this process."""
        if not self._is_ready() or (pickled := _pickled(items)) is None:
            return None
        shared = self._arrays.take((len(items), *self._preprocessing.size, 3))
        try:
            answer = self._pool.submit(worker.decode, pickled, shared.address)
        except BrokenExecutor as error:
            raise _worker_died() from error
        return Remote(shared.array, answer, self._preprocessing)

    def close(self) -> None:
        with self._lock:
            self._may_launch = False
            self._first_answer = None
            if self._pool:
                self._pool.shutdown(kill_workers=True)

    def _is_ready(self) -> bool:
        first_answer = self._first_answer
        if first_answer is None or not first_answer.done():
            return False
        error = first_answer.exception()
        if error and self._first_answer:
            self._first_answer = None
            _warn_of_threads(error)
        return error is None


def _pickled(items: list[Item]) -> bytes | None:
    try:
        pickled = pickle.dumps(items, pickle.HIGHEST_PROTOCOL)
    except pickle.PicklingError:
        return None
    return pickled if len(pickled) <= _MOST_BYTES_SENT else None


def _worker_died() -> RlleError:
    return RlleError(
        "A process that decodes images has died, perhaps for lack of memory. Run it again, with fewer --workers."
    )


def _warn_of_threads(error: BaseException) -> None:
    log.warning("Decoding on threads, which is slower: worker processes can't start here: %s.", first_line(error))
