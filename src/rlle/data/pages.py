"""A TIFF of several pages is several images. The first has the file's path, and the second is `scan.tif#1`."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from rlle.data.images.formats import TIFF_SIGNATURES
from rlle.data.items import BytesItem, EncodedItem, FileItem, Item
from rlle.errors import UnreadableImageError

AnyItem = TypeVar("AnyItem", bound=Item)

_TIFF_SUFFIXES = (".tif", ".tiff")
_FURTHER_PAGE = re.compile(r"(.*\.tiff?)#\d+", re.IGNORECASE)


def pages_of(item: AnyItem, most: int | None = None) -> list[AnyItem]:
    """Return an image for each page, up to `most`. Only a file whose name suits a TIFF is opened for that."""
    if not isinstance(item, EncodedItem) or item.page is not None:
        return [item]
    count = _count(item, most)
    if count == 1:
        return [item]
    return [replace(item, path=f"{item.path}#{page}" if page else item.path, page=page) for page in range(count)]


def without_page(path: str) -> str:
    match = _FURTHER_PAGE.fullmatch(path)
    return match[1] if match else path


def files_named_by_page(rows: Iterable[Item]) -> set[str]:
    """Return the files of which a table names a further page. There, the file's own path means only the first."""
    return {file for row in rows if (file := without_page(row.path)) != row.path}


def _count(item: EncodedItem, most: int | None) -> int:
    suffix = os.path.splitext(item.path.rpartition("#")[2])[1].lower()  # noqa: PTH122
    if suffix not in ("", *_TIFF_SUFFIXES) and not isinstance(item, BytesItem):
        return 1
    from rlle.data.images.tiff import count_pages  # Not at the top: tifffile is slow to load.

    if isinstance(item, FileItem):
        return count_pages(Path(item.path), most) if os.path.isfile(item.path) else 1  # noqa: PTH113
    with suppress(UnreadableImageError):
        if item.read_start(len(TIFF_SIGNATURES[0])) in TIFF_SIGNATURES:
            return count_pages(item.read(), most)
    return 1
