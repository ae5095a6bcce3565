"""Run several batches at once, each in an inference stream with its share of the CPU's threads.

Threads that share one batch wait for each other after every layer, and for longer whenever a decoder takes a core.
A GPU is kept busy in another way: the next batch is launched before the host waits for the one before.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import torch

Input = TypeVar("Input")
Output = TypeVar("Output")

# Fewer multiplications than this take a few milliseconds, of which a second thread saves little.
PRODUCTS_FOR_ONE_THREAD = 50_000_000

# Setting a thread's count also sets the default for new threads. That is undone before this lock is released.
_thread_counts = threading.Lock()


def thread_count() -> int:
    """Return how many threads PyTorch uses for the calling thread's operations.

    A thread keeps the default that it met at its first use of torch. Call this before, or it may meet a stream's share.
    """
    with _thread_counts:
        return torch.get_num_threads()


def stream_count(device: torch.device) -> int:
    return 2 if device.type == "cpu" and thread_count() % 2 == 0 else 1


@contextmanager
def single_threaded(wanted: bool = True) -> Iterator[None]:
    """For many small operations. Threads would meet after each, and on a busy machine one of them is often away."""
    threads = thread_count()
    torch.set_num_threads(1 if wanted else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def copy_to_host(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start the copy, and return a function that waits for it, but not for the work that was launched later."""
    if not tensor.is_cuda:
        on_host = tensor.cpu()  # Now, while the caller has its turn on MPS.
        return lambda: on_host
    copy = tensor.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(tensor.device).record_event()

    def waited() -> torch.Tensor:
        arrived.synchronize()
        return copy.clone()  # Pinned memory is scarce, and the caller may keep its rows.

    return waited


def one_ahead(inputs: Iterable[Input]) -> Iterator[Input]:
    """Yield each input once the next has been made, or has failed."""
    held: list[Input] = []
    try:
        for each in inputs:
            yield from held
            held = [each]
    except Exception:
        yield from held
        raise
    yield from held


def map_in_streams(
    function: Callable[[Input], Output], inputs: Iterable[Input], streams: int
) -> Generator[Output, None, None]:
    """Like `map`, and in order, but reading a few inputs ahead."""
    if streams == 1:
        yield from map(function, inputs)
        return
    pool = started_pool(streams, "rlle-stream", threads_each=max(1, thread_count() // streams))
    waiting: deque[Future[Output]] = deque()
    try:
        for future in _submitted(pool, function, inputs):
            waiting.append(future)
            if len(waiting) > streams:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class OneThread:
    """Runs small operations beside other work, on whose cores PyTorch's threads would spin. It starts on first use."""

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None

    def call(self, function: Callable[[Input], Output], argument: Input) -> Output:
        self._pool = self._pool or started_pool(1, "rlle-single", threads_each=1)
        return self._pool.submit(function, argument).result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()


def started_pool(count: int, name: str, *, threads_each: int) -> ThreadPoolExecutor:
    """Return a pool of `count` threads, each of which runs PyTorch's operations on `threads_each` threads."""
    pool, all_started = ThreadPoolExecutor(count, name), threading.Barrier(count)

    def start() -> None:
        torch.get_num_threads()  # A thread's first use of torch sets its count, and would undo ours.
        torch.set_num_threads(threads_each)
        all_started.wait()

    # A new thread reads the default and puts it back, since the caller may have a count of its own.
    with _thread_counts, ThreadPoolExecutor(1) as keeper:
        default = keeper.submit(torch.get_num_threads).result()
        try:
            wait([pool.submit(start) for _ in range(count)])
        finally:
            all_started.abort()  # After Ctrl-C, no thread may wait for one that never started.
            keeper.submit(torch.set_num_threads, default)
    return pool


def _submitted(
    pool: ThreadPoolExecutor, function: Callable[[Input], Output], inputs: Iterable[Input]
) -> Generator[Future[Output], None, None]:
    """A failure of the inputs takes its place in the queue, so that the results before it still arrive."""
    try:
        for each in inputs:
            yield pool.submit(function, each)
    except Exception as error:
        failure: Future[Output] = Future()
        failure.set_exception(error)
        yield failure
