"""Save the images that are unknown, and a sample of those that nearly were, for `rlle review`."""

import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlle.data.kept import DOUBTFUL_FOLDER, KEPT_NAME, kept_name
from rlle.errors import InputError, first_line
from rlle.inference.rows import Score
from rlle.runtime.events import log
from rlle.runtime.files import atomic_write, temporary_name
from rlle.server.monitoring import Metrics

# An image was nearly unknown if it would be at this many times the false-alarm rate.
_DOUBTFUL_RATE = 5
# But however high that rate is, no more of the familiar images than this are doubtful.
_MOST_DOUBTFUL = 0.2
_KEPT_FOR_EACH_DOUBTFUL = 5


class Keeper:
    """Sorts the answered images into two folders. The model's mistakes are mostly among the doubtful ones."""

    def __init__(self, folder: Path, limit: int, false_alarm: float, metrics: Metrics) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            probe = temporary_name(folder / "probe")
            probe.touch()
            probe.unlink()
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else first_line(error)
            raise InputError(f"Can't keep images in {folder}: {reason}. Choose another --keep.") from error
        self._unknown = _Folder(folder, limit, warns_when_full=True)
        self._doubtful = _Folder(folder / DOUBTFUL_FOLDER, math.ceil(limit / _KEPT_FOR_EACH_DOUBTFUL))
        self._highest_p_value = min(_DOUBTFUL_RATE * false_alarm, false_alarm + _MOST_DOUBTFUL)
        self._metrics = metrics

    def wants(self, row: Score) -> bool:
        return row.p_value is not None and row.p_value <= self._highest_p_value

    def keep(self, answered: Sequence[tuple[bytes, Score]]) -> None:
        """Save the files whose rows it `wants`. A failure is logged and counted, and never raised."""
        unknown = {data for data, row in answered if row.verdict == "unknown"}
        # The pages of a TIFF share one file, which goes where its strangest page belongs.
        for data in dict.fromkeys(data for data, _ in answered):
            if data in unknown:
                self._metrics.kept.labels(self._unknown.keep(data)).inc()
            else:
                self._doubtful.keep(data)

    def describe(self) -> dict[str, Any]:
        """Return the `keep` of `/info`."""
        doubtful = self._doubtful.describe()
        return self._unknown.describe() | {"doubtful": {key: doubtful[key] for key in ("images", "limit")}}


class _Folder:
    """Writes each file as it was sent, once, and never deletes one. A full folder takes more when files leave it."""

    def __init__(self, folder: Path, limit: int, *, warns_when_full: bool = False) -> None:
        self._folder = folder
        self._limit = limit
        self._warns_when_full = warns_when_full
        self._full = (
            f"{folder.name} holds the {limit:,} images of --keep-limit. No more are kept until some are moved out."
        )
        self._lock = threading.Lock()
        self._count = 0
        self._counted_at: int | None = None
        self._error: str | None = None

    def keep(self, data: bytes) -> str:
        """Return the outcome, as the metrics name it."""
        name = kept_name(data)
        with self._lock:
            try:
                return self._save(self._folder / name, data)
            except OSError as error:
                self._complain(f"Can't keep images in {self._folder.name}: {first_line(error)}.")
                return "failed"

    def describe(self) -> dict[str, Any]:
        with self._lock:
            try:
                self._recount()
            except OSError:  # It is made again for the next image.
                self._count = 0
            failure = None if self._error == self._full else self._error
            error = self._full if self._count >= self._limit else failure
            return {"folder": self._folder.name, "images": self._count, "limit": self._limit, "error": error}

    def _save(self, path: Path, data: bytes) -> str:
        if path.exists():
            return "repeat"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._recount()
        if self._count >= self._limit:
            if self._warns_when_full:
                self._complain(self._full)
            return "full"
        with atomic_write(path) as file:
            file.write(data)
        self._count += 1
        self._counted_at = self._folder.stat().st_mtime_ns
        self._error = None
        return "saved"

    def _recount(self) -> None:
        """List the folder only if somebody else has changed it."""
        changed_at = self._folder.stat().st_mtime_ns
        if changed_at != self._counted_at:
            self._count = sum(bool(KEPT_NAME.fullmatch(path.name)) for path in self._folder.iterdir())
            self._counted_at = changed_at

    def _complain(self, message: str) -> None:
        if message != self._error:
            log.warning("%s", message)
        self._error = message
