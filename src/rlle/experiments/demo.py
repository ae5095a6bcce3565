"""The images of `rlle demo`, which learns some digits and is then taught that the others are unknown."""

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

from rlle.data.images.pixels import Decoding
from rlle.data.items import Item
from rlle.data.opening import open_source
from rlle.errors import InputError
from rlle.runtime.files import atomic_write, check_writable, write_output

KNOWN_DIGITS = "0123456"
BACKBONE = "resnet18.a1_in1k"
IMAGE_SIZE = 64  # The digits have 8 x 8 pixels, so the backbone's usual 224 would only cost time.

_POOL_EVERY = 7
_MARKER = ".rlle-demo"


def write_images(folder: Path) -> None:
    """Write `train/` and `test/` of the known digits, `unseen/` of the others, and a mixed `pool/` and `inbox/`."""
    marker = folder / _MARKER
    check_writable(marker)
    if folder.is_dir() and any(folder.iterdir()) and not marker.exists():
        raise InputError(f"{folder} holds other files. Name a new or empty folder with -o.")
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    for position, item in enumerate(open_source("builtin:digits:train")):
        if position % _POOL_EVERY == 0:
            _write(item, folder / f"pool/{item.label}/{_number(item)}")
        elif str(item.label) in KNOWN_DIGITS:
            _write(item, folder / f"train/{item.label}/{_number(item)}")
    in_inbox = set()
    for item in open_source("builtin:digits:test"):
        known = str(item.label) in KNOWN_DIGITS
        _write(item, folder / f"{'test' if known else 'unseen'}/{item.label}/{_number(item)}")
        if item.label not in in_inbox:  # The first of each digit, whatever the model makes of it.
            in_inbox.add(item.label)
            _write(item, folder / f"inbox/digit-{item.label}")


def write_labels(paths: Iterable[str], table: Path) -> None:
    """Write what a person would save from the review page, taking the answers from the data set's own labels."""
    text = io.StringIO()
    rows = ((Path(path).relative_to(table.parent), Path(path).parent.name) for path in paths)
    csv.writer(text).writerows([("path", "label"), *((p, d if d in KNOWN_DIGITS else "unknown") for p, d in rows)])
    write_output(table, os.fsencode(text.getvalue()))


def _write(item: Item, stem: Path) -> None:
    with atomic_write(stem.with_suffix(".png")) as file:
        item.open(Decoding()).save(file, "PNG")


def _number(item: Item) -> str:
    return item.path.rpartition("#")[2].zfill(4)
