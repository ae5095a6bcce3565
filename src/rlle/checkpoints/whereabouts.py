"""Where images were last seen on this machine, by their hashes. It is in the cache, and never travels."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from rlle.checkpoints.table import ImageTable, Row
from rlle.errors import first_line
from rlle.runtime.events import log
from rlle.runtime.files import cache_folder
from rlle.runtime.ranks import ranks

_WAIT_SECONDS = 60
_KEYS_AT_ONCE = 500


def holder_of(path: str) -> str | None:
    """Return the file that holds an image, as `a.zip` holds `a.zip#cat/1.jpg`; None if there is no such file."""
    while path and not os.path.exists(path):  # noqa: PTH110
        path = path.rpartition("#")[0]
    return path or None


def remember(places: Iterable[tuple[bytes, str]]) -> None:
    """Note each path under its key. A failure only means that `--train` will be needed."""
    rows = [(key, os.fsencode(os.path.abspath(path))) for key, path in places if holder_of(path)]  # noqa: PTH100
    if rows and ranks().is_main:
        try:
            with _database() as database:
                database.executemany("INSERT OR REPLACE INTO places VALUES (?, ?)", rows)
        except (OSError, sqlite3.Error) as error:
            log.info("Can't note where the images lie, so later commands may need --train: %s.", first_line(error))


def remember_images(rows: Iterable[Row]) -> None:
    remember((row.digest, row.path) for row in rows)


def forget(keys: Iterable[bytes]) -> None:
    if _file().is_file() and ranks().is_main:
        with _database() as database:
            database.execute("PRAGMA secure_delete = ON")
            database.executemany("DELETE FROM places WHERE key = ?", ((key,) for key in keys))


def recall(keys: Sequence[bytes]) -> dict[bytes, list[str]]:
    """Return the paths that were noted for each key, the latest first. Those below the working folder are relative."""
    places = defaultdict(list)
    here = os.path.join(Path.cwd(), "")  # noqa: PTH118
    try:
        with _database() as database:
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                some = keys[start : start + _KEYS_AT_ONCE]
                query = f"SELECT key, path FROM places WHERE key IN ({','.join('?' * len(some))}) ORDER BY rowid DESC"
                for key, path in database.execute(query, some):
                    places[key].append(os.fsdecode(path).removeprefix(here))
    except (OSError, sqlite3.Error):  # The caller says which images it lacks.
        return {}
    return dict(places)


def located(table: ImageTable) -> ImageTable:
    """Give each row without a path the latest one that still exists, or else the latest."""
    lacking = [row for row in table if not row.path]
    places = recall([row.digest for row in lacking])
    found = ((row, places[row.digest]) for row in lacking if row.digest in places)
    return table.put(replace(row, path=next(filter(holder_of, paths), paths[0])) for row, paths in found)


def _file() -> Path:
    return cache_folder() / "whereabouts.sqlite"


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    _file().parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(_file(), timeout=_WAIT_SECONDS)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS places (key BLOB, path BLOB, PRIMARY KEY (key, path))")
        yield database
