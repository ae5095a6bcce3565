"""Find a model's images again, by their content. A checkpoint has only their hashes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlle.checkpoints import whereabouts
from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.metadata import TrainingRecord
from rlle.checkpoints.names import last_name
from rlle.checkpoints.table import Row
from rlle.data.items import Item, digest_of
from rlle.data.opening import open_source
from rlle.data.reading import digests_of
from rlle.data.sources.base import Split
from rlle.errors import InputError


@dataclass(frozen=True)
class Places:
    """Where a model's images may be."""

    model: Path
    train: Sequence[str] = ()
    val: str | None = None
    """These two are the user's, and come before what this machine remembers."""


def find_images(rows: Sequence[Row], model: Checkpoint, places: Places, workers: int) -> dict[bytes, Item]:
    """Return those of the images that can be found, whatever their names and labels are now."""
    wanted = {row.digest for row in rows}
    found: dict[bytes, Item] = {}
    for items in _candidates(rows, model, places) if wanted else ():
        for digest, item in zip(digests_of(items, workers, "Earlier images"), items, strict=True):
            if isinstance(digest, bytes) and digest in wanted:
                found.setdefault(digest, item)
        if len(found) == len(wanted):
            break
    whereabouts.remember((digest, item.path) for digest, item in found.items())
    return found


def find_source(text: str, split: Split | None, record: TrainingRecord, places: Places) -> list[Item]:
    """List a source by the name that a checkpoint has: in the working folder, the checkpoint's, or one above that."""
    if text in (*places.train, places.val):
        return list(open_source(text, split))
    key = _key_of(text, record)
    for candidate in [*whereabouts.recall([key]).get(key, ()), *_spellings(text, places)]:
        with suppress(InputError):
            return list(open_source(candidate, split))
    return []


def remember_places(model: Checkpoint, path: Path) -> None:
    """An old file names its images, or its sources. Saving it again drops those names, so note them first."""
    record = model.training
    if model.table:
        whereabouts.remember_images(model.table)
    elif record:
        spellings = ((text, each) for text in record.sources for each in reversed(_spellings(text, Places(path))))
        whereabouts.remember((_key_of(text, record), each) for text, each in spellings)


def remember_source(model: Checkpoint, text: str) -> None:
    """For a model without a table, whose sources stand for its images."""
    if model.training and model.table is None:
        whereabouts.remember([(_key_of(text, model.training), text)])


def _key_of(source: str, record: TrainingRecord) -> bytes:
    return digest_of("source", record.fingerprint, last_name(source))


def _spellings(text: str, places: Places) -> list[str]:
    beside_model = (os.path.join(folder, text) for folder in places.model.resolve().parents)  # noqa: PTH118
    return [] if text == "-" else list(dict.fromkeys([text, *beside_model]))


def _candidates(rows: Sequence[Row], model: Checkpoint, places: Places) -> Iterator[list[Item]]:
    for text in (*places.train, *filter(None, [places.val])):
        yield list(open_source(text, "train" if text in places.train else "val"))
        yield list(open_source(text))
    noted = whereabouts.recall([row.digest for row in rows])
    paths = (path for row in rows for path in (row.path, *noted.get(row.digest, ())))
    items: list[Item] = []
    for holder in dict.fromkeys(filter(None, map(whereabouts.holder_of, paths))):
        with suppress(InputError):
            items += open_source(holder)
    yield items
    record = model.training
    if record:
        for text in record.sources:
            yield find_source(text, "train", record, places)
        yield find_source(model.calibration_data or record.data, "val", record, places)
        for text in record.sources:  # A folder's table or its splits may have changed since.
            yield find_source(text, None, record, places)
