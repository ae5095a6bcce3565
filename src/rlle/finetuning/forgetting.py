"""`teach --forget`: take images out of a model's table. All else is then fitted anew from what is left."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rlle.checkpoints.table import ImageTable, LearntBy, Role, Row, group_apart
from rlle.checkpoints.whereabouts import recall
from rlle.data.items import Item
from rlle.data.opening import open_source
from rlle.data.reading import digests_of
from rlle.errors import InputError

# Paths stay strings here, as the table has them.
# ruff: noqa: PTH100


def rows_to_forget(sources: Sequence[str], table: ImageTable, workers: int) -> list[Row]:
    """Find images by their content. Files that are gone are found by where this machine last saw them."""
    noted = recall([row.digest for row in table])
    by_place = defaultdict(list)
    for row in table:
        for path in filter(None, (row.path, *noted.get(row.digest, ()))):
            by_place[os.path.abspath(path)].append(row)

    rows: dict[bytes, Row] = {}
    for source in sources:
        place = os.path.abspath(source)
        below = (place + os.sep, f"{place}#")
        places = {path for path in by_place if path == place or path.startswith(below)}
        items = _items_of(source, may_be_gone=bool(places))
        found = []
        for item, digest in zip(items, digests_of(items, workers, source), strict=True):
            if not isinstance(digest, bytes):
                places.add(os.path.abspath(item.path))
            elif known := table.get(digest):
                found.append(known)
                places.discard(os.path.abspath(item.path))  # Others may have had its name before.
        found += [row for path in sorted(places) for row in by_place.get(path, [])]
        if not found:
            raise InputError(f"The model has no image of {source}, so there is nothing to forget. Check the path.")
        rows |= {row.digest: row for row in found}
    return list(rows.values())


def without_images(table: ImageTable, rows: Sequence[Row]) -> ImageTable:
    """Also drop the repulsion images that were made from them, and their hashes where those name a group."""
    digests = {row.digest for row in rows}
    table = table.without(rows)
    table = table.without(row for row in table.having(Role.REPULSION) if _may_be_made_from(row, digests))
    names = digests | set(map(group_apart, digests))
    renamed: dict[bytes, bytes] = {}
    return table.put(
        replace(row, group=renamed.setdefault(row.group, row.digest)) for row in table if row.group in names
    )


def trained_the_backbone(rows: Sequence[Row]) -> int:
    return sum(row.learnt_by == LearntBy.BACKBONE for row in rows)


def _items_of(source: str, *, may_be_gone: bool) -> list[Item]:
    try:
        return list(open_source(source))
    except InputError:
        if may_be_gone:
            return []
        raise


def _may_be_made_from(row: Row, digests: set[bytes]) -> bool:
    """Before format 5, an image of shuffled patches did not name its original."""
    is_unnamed = row.group == row.digest and any(source.startswith("patches:") for source in row.repels)
    return row.group in digests or is_unnamed
