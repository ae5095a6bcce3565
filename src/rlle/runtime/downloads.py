"""Downloads from plain web servers: allowed by `RLLE_DOWNLOAD`, checked, and quick to give up."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.error import URLError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from rlle.errors import DownloadError, InputError, first_line
from rlle.runtime.events import progress
from rlle.runtime.files import atomic_write, cache_folder

FALLBACK_SECONDS = 5.0
STALL_SECONDS = 30.0
RETRY_PAUSES = (1.0, 3.0)

T = TypeVar("T")

_has_fallback = ContextVar("has_fallback", default=False)


@dataclass(frozen=True)
class RemoteFile:
    url: str
    checksum: str
    """`algorithm:digits`. The digits may be a prefix, as in torchvision's file names."""

    @property
    def name(self) -> str:
        return PurePosixPath(urlsplit(self.url).path).name

    def matches(self, path: Path) -> bool:
        return has_checksum(path, self.checksum)


def has_checksum(path: Path, checksum: str) -> bool:
    algorithm, _, digits = checksum.partition(":")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest().startswith(digits)


def download_policy() -> str:
    policy = os.environ.get("RLLE_DOWNLOAD", "").strip().lower() or "all"
    if policy not in ("all", "hub", "none"):
        raise InputError(f"RLLE_DOWNLOAD can't be '{policy}'. Set it to all, hub or none.")
    return policy


@contextmanager
def impatient() -> Iterator[None]:
    """Inside the block, give up on a silent server after a few seconds: the caller has a fallback."""
    token = _has_fallback.set(True)
    try:
        yield
    finally:
        _has_fallback.reset(token)


def within_deadline(call: Callable[[], T]) -> T:
    """Wait for a server's first answer. A socket's own time-out covers neither name look-up nor a trickle."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    seconds = FALLBACK_SECONDS if _has_fallback.get() else STALL_SECONDS
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


class UnavailableError(DownloadError):
    """A download failed. `reason` is the short form, for a caller that falls back to something else."""

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(f"{reason}. {advice}")
        self.reason = reason


def download_path(folder: str, name: str) -> Path:
    """Return where a download is kept, and where people without a network can put it."""
    return cache_folder() / "downloads" / folder / name


def download(remote: RemoteFile, folder: str) -> Path:
    """Return the file in the cache's `downloads/folder`, fetching it unless a sound copy is there."""
    path = download_path(folder, remote.name)
    if path.is_file() and remote.matches(path):
        return path
    if (policy := download_policy()) != "all":
        reason = f"RLLE_DOWNLOAD={policy} does not allow it"
    elif (failure := _fetch(remote, path)) is None:
        return path
    else:
        reason = failure
    state = " (the copy there has the wrong checksum)" if path.exists() else ""
    raise UnavailableError(
        f"Can't download {remote.name}: {reason}", f"Get {remote.url} another way and save it as {path}{state}."
    )


def _address(remote: RemoteFile) -> str:
    mirror = os.environ.get("RLLE_MIRROR")
    parts = urlsplit(remote.url)
    return f"{mirror.rstrip('/')}/{parts.netloc}{parts.path}" if mirror else remote.url


def _fetch(remote: RemoteFile, path: Path) -> str | None:
    """Return why the download failed, or None."""
    pauses = list(RETRY_PAUSES)
    while True:
        try:
            request = Request(_address(remote), headers={"User-Agent": "rlle"})
            response = within_deadline(lambda: urlopen(request, timeout=STALL_SECONDS))  # noqa: B023
        except (OSError, HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, URLError) and isinstance(error.reason, OSError) else error
            failure = first_line(cause)
            slow = isinstance(cause, TimeoutError) and not _has_fallback.get()
            if not slow and getattr(error, "code", None) not in (429, 500, 502, 503, 504):
                return failure
        else:
            try:
                with response:
                    _save(response, remote, path)
                return None
            except DownloadError as error:
                failure = str(error)
        if not pauses:
            return failure
        time.sleep(pauses.pop(0))


def _save(response: HTTPResponse, remote: RemoteFile, path: Path) -> None:
    size = response.length
    with atomic_write(path) as file, progress(f"Downloading {remote.name}", size, "bytes") as advance:
        while chunk := _read(response):
            advance(file.write(chunk))
        file.flush()
        if size is not None and file.tell() < size:
            raise DownloadError(f"the transfer broke off after {file.tell():,} of {size:,} bytes")
        if not remote.matches(Path(file.name)):
            raise DownloadError("what arrived has the wrong checksum")


def _read(response: HTTPResponse) -> bytes:
    # Apart from the write, so that a full disk is not taken for a network fault.
    try:
        return response.read1(1 << 20)
    except (OSError, HTTPException) as error:
        raise DownloadError(f"the transfer broke off ({first_line(error)})") from error
