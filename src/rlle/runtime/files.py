"""Reading text files, and writing files so that they appear whole or not at all."""

import io
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import chardet
from chardet import EncodingEra
from platformdirs.unix import Unix

from rlle.errors import InputError, first_line, listing
from rlle.runtime.events import log
from rlle.runtime.ranks import ranks

_CHUNK_BYTES = 1 << 20
_UNAMBIGUOUS = ("ascii", "utf")
_WORD = re.compile(r'[^\s,;|/"]+')


def cache_folder() -> Path:
    """Return the root of the download and feature cache."""
    # ~/.cache on every system, as with PyTorch and Hugging Face. People keep files there that they fetched by hand.
    return Path(os.environ.get("RLLE_CACHE") or Unix("rlle").user_cache_dir).expanduser()


def temporary_name(path: Path) -> Path:
    """Return an unused, hidden name in the same folder, from which a rename is atomic."""
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(6)}.part")


def is_stream(path: Path) -> bool:
    # A rename would replace /dev/null or a named pipe with a plain file.
    return path.is_char_device() or path.is_fifo()


def check_writable(path: Path) -> None:
    """Refuse an output that can't be written, before any work is spent on it. Leaves nothing behind."""
    try:
        if is_stream(path):
            return
        if path.is_dir():
            raise InputError(f"Can't write {path}: it is a folder. Name a file.")
        nearest = next(folder for folder in path.resolve().parents if folder.exists())
        probe = temporary_name(nearest / path.name)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise InputError(f"Can't write {path}: {first_line(error)}. Choose another place.") from error


@contextmanager
def atomic_write(path: Path, *, backup: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block ends without an error.

    With `backup`, a file that gets replaced is kept as `NAME.bak`.
    """
    if is_stream(path):
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()  # Write through a symbolic link instead of replacing it.
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = temporary_name(target)
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
            if backup:
                _keep_copy(target)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _keep_copy(path: Path) -> None:
    # A link or a copy, not a move: `path` must exist at every moment.
    partial = temporary_name(path)
    try:
        try:
            partial.hardlink_to(path)
        except OSError:
            shutil.copy2(path, partial)
        partial.replace(path.with_name(path.name + ".bak"))
    finally:
        partial.unlink(missing_ok=True)


def write_output(path: Path, content: bytes, *, backup: bool = False) -> None:
    """Write one of a command's results. Under torchrun every rank has it, and the first writes it."""
    if ranks().is_main:
        with atomic_write(path, backup=backup) as file:
            file.write(content)


@dataclass(frozen=True)
class Text:
    content: str
    """With plain newlines."""
    warnings: tuple[str, ...] = ()


def read_text(path: Path, *, kind: str, limit: int) -> str:
    text = decode_text(read_bytes(path, kind=kind, limit=limit), str(path), kind=kind)
    for warning in text.warnings:
        log.warning("%s", warning)
    return text.content


def read_bytes(path: Path, *, kind: str, limit: int) -> bytes:
    """Refuse a file by its size, before any of it is read. A pipe has no size, so it is read up to the limit."""
    too_large = InputError(f"{path} is over {limit >> 20} MiB, the limit for a {kind}. Is it the right file?")
    content = io.BytesIO()
    try:
        if path.stat().st_size > limit:
            raise too_large
        with path.open("rb") as file:
            # In pieces, because `read(limit)` would ask for all that memory at once.
            while piece := file.read(_CHUNK_BYTES):
                content.write(piece)
                if content.tell() > limit:
                    raise too_large
    except OSError as error:
        raise InputError(f"Can't read the {kind} {path}: {first_line(error)}.") from error
    return content.getvalue()


def decode_text(data: bytes, path: str, *, kind: str) -> Text:
    encoding = encoding_of(data)
    if encoding is None:
        raise InputError(f"The {kind} {path} is not a text file. Save it as UTF-8 text.")
    try:
        content = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        raise InputError(f"The {kind} {path} is cut short or damaged. Save it again as UTF-8 text.") from error
    return Text(content, warnings_of_guess(path, encoding, content, "save it as UTF-8; Excel calls that CSV UTF-8"))


def encoding_of(data: bytes, era: EncodingEra = EncodingEra.MODERN_WEB) -> str | None:
    """Return None for what is no text. In a few words, the encodings of other eras would often win by chance."""
    return chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1, no_match_encoding=None)["encoding"]


def warnings_of_guess(subject: str, encoding: str, content: str, remedy: str) -> tuple[str, ...]:
    """A legacy encoding is a guess, which only the user can check."""
    if encoding.lower().startswith(_UNAMBIGUOUS):
        return ()
    words = (match[0][:40] for match in _WORD.finditer(content) if not match[0].isascii())
    shown = listing(dict.fromkeys(words))
    return (f"Reading {subject} as {encoding}, which gives {shown}. If that is wrong, {remedy}.",)
