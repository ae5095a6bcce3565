"""Paths on standard input."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rlle.data.items import BrokenItem, FileItem, Item

# Paths stay strings here, to be reported as the user wrote them.
# ruff: noqa: PTH112

_CHUNK_BYTES = 1 << 16
_NUL = re.compile(b"\0")
_LINE_END = re.compile(rb" *[\r\n]")  # On Windows, `echo a.jpg | rlle score -` leaves a space.
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def stdin_items() -> Iterator[Item]:
    """List the paths as they arrive."""
    encoding = sys.getfilesystemencoding()
    for line in _lines():
        # Not `os.fsdecode`: on Windows it fails on a name in the console's code page.
        path = line.decode(encoding, "surrogateescape").removeprefix("\ufeff")
        if not path.strip() or os.path.isdir(path):  # `find` lists folders too, and then their files.
            continue
        label = Path(path).parent.name or None
        if _UNDECODED_BYTE.search(path) and not os.path.lexists(path):
            yield BrokenItem(path, label, f"no such file, and its name is not {encoding}; on Windows, run chcp 65001")
        else:
            yield FileItem(path, label)


def _lines() -> Iterator[bytes]:
    """Cut the input at NULs if its first piece has one, and else at the ends of lines."""
    # Unbuffered: a thread that is blocked in a buffered read would abort the interpreter's exit.
    stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    pending = b""
    separator = None
    while chunk := stream.read(_CHUNK_BYTES):
        pending += chunk
        separator = separator or next((mark for mark in (_NUL, _LINE_END) if mark.search(pending)), None)
        *lines, pending = (separator or _LINE_END).split(pending)
        yield from lines
    yield pending
