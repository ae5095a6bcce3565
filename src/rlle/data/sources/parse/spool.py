"""Images inside a larger file, read by position."""

import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rlle.data.items import EncodedItem, check_size
from rlle.errors import UnreadableImageError, first_line
from rlle.runtime.temporary import NamelessFile

# A new spool after this many bytes lets `score` free the old one.
_SPOOL_BYTES = 1 << 30


class Spool(NamelessFile):
    """Holds what can't be read out of order where it is. It goes with its last item."""

    def __init__(self) -> None:
        super().__init__()
        self._appending = threading.Lock()
        self.size = 0

    def append(self, content: IO[bytes]) -> int:
        """Store `content`, and return where it starts."""
        with self._appending:
            start = self.size
            self.size = self.write(start, content)
        return start


_in_use: weakref.WeakSet[Spool] = weakref.WeakSet()
_choosing = threading.Lock()


def spooled(path: str, label: str | None, content: IO[bytes], size: int) -> "SliceItem":
    """Keep `content` on disk. Sources share a spool, since hundreds of shards can't each hold a file open."""
    with _choosing:
        spool = next((each for each in _in_use if each.size < _SPOOL_BYTES), None) or Spool()
        _in_use.add(spool)
    return SliceItem(path, label, spool, spool.append(content), size)


@dataclass(frozen=True, slots=True, eq=False)
class SliceItem(EncodedItem):
    holder: Path | NamelessFile
    start: int
    size: int

    def read(self) -> bytes:
        check_size(self.size)
        return self.read_start(self.size)

    def read_start(self, size: int) -> bytes:
        size = min(size, self.size)
        if isinstance(self.holder, NamelessFile):
            return self.holder.read(self.start, size)
        try:
            with self.holder.open("rb") as file:
                file.seek(self.start)
                return file.read(size)
        except OSError as error:
            raise UnreadableImageError(first_line(error)) from error
