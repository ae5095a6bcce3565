"""Work on several batches at once, each with its share of the CPU's threads.

Threads that share one batch wait for each other after every layer, and for longer whenever a decoder takes a core.
On a GPU, one lane keeps it fed while the other waits for its results.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Input = TypeVar("Input")
Output = TypeVar("Output")


def lanes_for(device: torch.device) -> int:
    return 2 if device.type == "cuda" or (device.type == "cpu" and torch.get_num_threads() % 2 == 0) else 1


def in_lanes(function: Callable[[Input], Output], inputs: Iterable[Input], lanes: int) -> Generator[Output, None, None]:
    """Like `map`, and in order, but reading a few inputs ahead."""
    if lanes == 1:
        yield from map(function, inputs)
        return
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(lanes, "rlle-lane", _use_threads, (max(1, threads // lanes),))
    waiting: deque[Future[Output]] = deque()
    try:
        for future in _submitted(pool, function, inputs):
            waiting.append(future)
            if len(waiting) > lanes:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # A lane's count has also become the default for new threads.


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first use of torch sets its count, and would undo ours.
    torch.set_num_threads(count)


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
