"""How a sheet is cut into cells, which row is its header, and which column names the images."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlle.data.pages import without_page
from rlle.data.sources.parse.columns import LABEL_COLUMNS, header_word
from rlle.data.sources.parse.file_kinds import is_image_name
from rlle.data.sources.parse.tables import SAMPLED_ROWS, Dialect, Row
from rlle.data.sources.resolve.locating import Index, is_at, locate
from rlle.errors import InputError

# Paths stay strings here, to be reported as the user wrote them.
# ruff: noqa: PTH113

_PATH_COLUMNS = ("path", "image_path", "file_path", "filepath", "file", "file_name", "filename", "image", "img")
_ID_COLUMNS = ("image_id", "image_name", "id")


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    """Empty if it has none."""
    body: list[Row]
    path_column: int
    base: str | None
    """Where the paths start. None if the images are found by name."""
    skipped_lines: Sequence[int]


class _PathFit(NamedTuple):
    """How well a dialect and a base explain a table. The greatest wins."""

    files_found: int
    rows_with_paths: int
    rows_of_one_width: int


class _NameFit(NamedTuple):
    """How much a column looks like the names of images. Labels and row numbers may be such names too."""

    is_enough: bool
    is_titled: bool
    found_as_written: int
    found: int
    has_first_cell: bool


def find_sheet(table: str, dialects: list[Dialect], bases: Sequence[str], index: Index) -> Sheet | None:
    """Choose how the cells are cut and where the paths start, by the images that each way finds.

    Paths start from the one of `bases` that has the most of them. If none has any, `index` finds them by name.
    """
    starts: Sequence[str | None] = bases or [None]
    ways = [(dialect, base) for base in starts for dialect in dialects]
    dialect, base = max(ways, key=lambda way: _path_fit(*way))
    by_names = _sheet_of_names(table, dialects, index) if _path_fit(dialect, base).files_found == 0 else None
    return by_names or _sheet_of_paths(table, dialect, base)


def _path_fit(dialect: Dialect, base: str | None) -> _PathFit:
    rows = [row for row in dialect.sample if _paths_in(row, base)]
    found = 0
    if base is not None:
        found = sum(any(is_at(cell, base) for cell in _paths_in(row, base)) for row in rows)
    if dialect.is_spaced:
        is_list = 2 * len(rows) > len(dialect.sample)  # Notes that mention a file are no list.
        return _PathFit(found, len(rows), 0) if is_list else _PathFit(-1, 0, 0)
    if not rows:
        return _PathFit(0, 0, 0)
    width, alike = Counter(len(row.cells) for row in rows).most_common(1)[0]
    return _PathFit(found, len(rows), alike if width > 1 else 0)


def _sheet_of_paths(table: str, dialect: Dialect, base: str | None) -> Sheet | None:
    rows = _all_rows(dialect, table)
    first = next((at for at, row in enumerate(rows) if _paths_in(row, base)), None)
    if first is None:
        return None
    header = _header(rows[:first], rows[first])
    column = _path_column(header, rows[first : first + SAMPLED_ROWS])
    body = []
    skipped = []
    for row in _without_headers(rows[first:], header):
        cell = row[column]
        if cell in _paths_in(row, base) or (cell and base is not None and os.path.isfile(locate(cell, base))):
            body.append(row)
        elif not _is_comment(row):
            skipped.append(row.line)
    return Sheet(header, body, column, base, skipped)


def _path_column(header: list[str], rows: list[Row]) -> int:
    """Of the columns that hold paths, take the one with a fitting title, or else the fullest."""
    counts = Counter(at for row in rows for at, cell in enumerate(row.cells) if names_image(cell))
    words = [header_word(cell) if at in counts else "" for at, cell in enumerate(header)]
    for word in _PATH_COLUMNS:
        if word in words:
            return words.index(word)
    return counts.most_common(1)[0][0]


def _sheet_of_names(table: str, dialects: list[Dialect], index: Index) -> Sheet | None:
    """Look for a column that names images which lie elsewhere, such as `7.jpg`, `7` or `/data/upload/7.jpg`."""
    ways = []
    for dialect in dialects:
        width = max((len(row.cells) for row in dialect.sample), default=0)
        ways += [(_name_fit(table, dialect, column, index), dialect, column) for column in range(width)]
    ways = [way for way in ways if way[0].is_enough]
    if not ways:
        return None
    _, dialect, column = max(ways, key=lambda way: way[0])

    def is_data(row: Row) -> bool:
        # A missing image has a suffix or a number in its name. A header or a row of totals has neither.
        is_name = names_image(row[column]) or re.fullmatch(r"\S*\d\S*", row[column])
        return bool(index.matches(row[column], table) or (is_name and not _is_comment(row)))

    rows = _all_rows(dialect, table)
    first = next(at for at, row in enumerate(rows) if index.matches(row[column], table))
    header = _header([row for row in rows[:first] if not is_data(row)], rows[first])
    start = next((at + 1 for at, row in enumerate(rows[:first]) if row.cells == header), 0)
    rows = _without_headers(rows[start:], header)
    body = [row for row in rows if is_data(row)]
    skipped = [row.line for row in rows if not is_data(row) and not _is_comment(row)]
    return Sheet(header, body, column, None, skipped)


def _name_fit(table: str, dialect: Dialect, column: int, index: Index) -> _NameFit:
    cells = [row[column] for row in dialect.sample]
    found = [cell for cell in set(cells) if index.matches(cell, table)]
    are_most = 2 * len(found) >= len(cells) - 1
    return _NameFit(
        is_enough=bool(found) and (are_most or any(map(is_image_name, found))),
        is_titled=any(header_word(cell) in (*_PATH_COLUMNS, *_ID_COLUMNS) for cell in cells),
        found_as_written=sum(bool(index.exact_matches(cell)) for cell in found),
        found=len(found),
        has_first_cell=bool(cells[0]),
    )


def _all_rows(dialect: Dialect, table: str) -> list[Row]:
    rows = dialect.rows()
    for row in rows:
        for cell in row.cells:
            if "\n" in cell and any(map(is_image_name, re.split("[\t;,|\n]", cell))):
                raise InputError(f"{table}, up to line {row.line}: a quotation mark is left open, and swallows rows.")
    return rows


def _is_comment(row: Row) -> bool:
    return row[0].startswith("#")


def names_image(cell: str) -> bool:
    return is_image_name(without_page(cell)) or bool(re.search(r"\.(npz|parquet)#", cell, re.IGNORECASE))


def _paths_in(row: Row, base: str | None) -> list[str]:
    """Return the cells that name images. Behind a leading `#`, only a file that exists is no comment."""
    cells = filter(names_image, row.cells)
    return [cell for cell in cells if not cell.startswith("#") or os.path.isfile(locate(cell, base or ""))]


def _header(above: list[Row], first: Row) -> list[str]:
    """Pick the header from the rows above the data, which may also hold titles and notes."""
    known = {*_PATH_COLUMNS, *_ID_COLUMNS, *LABEL_COLUMNS}
    candidates = [row.cells for row in reversed(above)]
    for cells in candidates:
        if known & set(map(header_word, cells)):
            return cells
    filled = sum(map(bool, first.cells))
    for cells in candidates:
        untitled = 0 if cells[0] else 1  # A data frame's index has no title.
        if sum(map(bool, cells)) >= max(2, filled - untitled):
            return cells
    return []


def _without_headers(rows: list[Row], header: list[str]) -> list[Row]:
    """Tables that were joined repeat their header."""
    words = list(map(header_word, header))
    return [row for row in rows if len(row.cells) != len(words) or list(map(header_word, row.cells)) != words]
