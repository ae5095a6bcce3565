"""One writer at a time for each model."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from rlle.runtime.events import log
from rlle.runtime.files import is_stream
from rlle.runtime.ranks import ranks


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Wait until no other command is writing this model, and keep others waiting until the block ends.

    Load the model inside the block, so that it holds what the earlier writer added. Readers never wait.
    """
    with ExitStack() as stack:
        if ranks().is_main and not is_stream(path):
            stack.enter_context(_locked(path))
        ranks().gather(None)  # The other ranks must not load the model before the first has the lock.
        yield


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    target = path.resolve()
    lock_path = target.with_name(f".{target.name[:200]}.lock")
    lock = FileLock(lock_path, mode=0o666)  # A colleague's account must be able to open it, and wait.
    try:
        _acquire(lock, path)
    except OSError as error:
        if error.errno != errno.ENOLCK:
            raise
        log.warning("This file system has no locks, so let no other command write %s meanwhile.", path)
    try:
        yield
    finally:
        # While it is still held. filelock then sends a waiter, which has locked the old file, to a new one.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


def _acquire(lock: BaseFileLock, path: Path) -> None:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another command that is writing %s.", path)
        lock.acquire()
