"""Ctrl-C and SIGTERM, held back while something is half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a signal that arrives inside the block when the block ends."""
    if threading.current_thread() is not threading.main_thread():  # Signals never interrupt another thread.
        yield
        return
    arrived: list[int] = []
    handlers = {
        number: signal.signal(number, lambda caught, _: arrived.append(caught))
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not None  # A handler that Python did not install can't be put back.
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in arrived:
            signal.raise_signal(caught)
