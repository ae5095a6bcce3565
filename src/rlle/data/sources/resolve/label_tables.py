"""Tables of images and labels: the rows of a split, with the images that they name."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rlle.data.items import FileItem, Item
from rlle.data.pages import without_page
from rlle.data.sources.base import Listing, Request
from rlle.data.sources.parse.columns import Column
from rlle.data.sources.parse.tables import MAX_TABLE_BYTES, read_table_file
from rlle.data.sources.resolve.label_columns import Labels, find_labels
from rlle.data.sources.resolve.locating import Index, Mention, images_near, locate, shares_only_its_name
from rlle.data.sources.resolve.sheets import Sheet, find_sheet
from rlle.data.sources.resolve.split_columns import find_splits
from rlle.data.sources.resolve.splits import kind_of, serving
from rlle.errors import EmptySourceError, InputError, listing
from rlle.runtime.files import read_bytes

# Paths stay strings here, to be reported as the user wrote them.
# ruff: noqa: PTH118, PTH120

_NO_LABEL_COLUMNS = ("id", "index", "unnamed:_0", "text", "caption", "prompt")
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?E\+\d+")


@dataclass(frozen=True)
class Table:
    """The rows of one split, with what there is to say of them once they are used."""

    path: str
    items: list[Item]
    other_items: list[Item]
    """The rows of the other splits."""
    splits: list[str]
    origins: list[str]
    """Empty if it has no labels."""
    is_guess: bool
    """No header calls a column the labels."""
    warnings: list[str]
    label_warnings: list[str]
    """These matter only if the labels are wanted from this table."""


def table_listing(path: str, request: Request) -> Listing:
    """List the images that a table names, in its order."""
    data = read_bytes(Path(path), kind="label table", limit=MAX_TABLE_BYTES)
    bases = (os.path.dirname(path), "")
    table = read_table(path, data, request, bases, Index(partial(images_near, path)))
    return Listing(
        table.items,
        splits=table.splits,
        origins=table.origins,
        has_choice=bool(request.choice),
        is_label_table=True,
        warnings=[*table.warnings, *table.label_warnings],
    )


def read_table(path: str, data: bytes, request: Request, bases: Sequence[str], index: Index) -> Table:
    """Join the sheets that are asked for. `find_sheet` says what `bases` and `index` are for."""
    file = read_table_file(data, path)
    names_sheet = request.choice in file.sheets
    sheets = {}
    for title, dialects in file.sheets.items():
        if not names_sheet or title == request.choice:
            sheet = find_sheet(path, dialects, bases, index)
            if sheet:
                sheets[title] = sheet
    if not sheets:
        raise EmptySourceError(
            f"{path} names no image files. One column must hold paths, such as cats/1.jpg, or the names of images "
            "in the table's folder or below it."
        )
    chosen = serving(sheets, request.split)
    if not chosen and len(sheets) > 1 and not all(map(kind_of, sheets)):
        raise InputError(f"{path} names images in the sheets {listing(sheets)}. Choose one: '{path}#{min(sheets)}'.")
    of_sheet = Request(request.split) if names_sheet else request
    parts = [_read_sheet(path, title, sheets[title], of_sheet, index) for title in chosen or sheets]
    return Table(
        path,
        items=[item for part in parts for item in part.items],
        other_items=[item for part in parts for item in part.other_items],
        splits=[f"the sheet {title}" for title in chosen] + [split for part in parts for split in part.splits],
        origins=[origin for part in parts for origin in part.origins],
        is_guess=any(part.is_guess for part in parts),
        warnings=[*file.warnings, *(warning for part in parts for warning in part.warnings)],
        label_warnings=[warning for part in parts for warning in part.label_warnings],
    )


def _read_sheet(path: str, title: str, sheet: Sheet, request: Request, index: Index) -> Table:
    width = _width(sheet.header) or _usual_width(sheet)
    columns = _columns(sheet, width)
    splits = find_splits(columns, request, path)
    others = splits.other_columns(columns)
    guesses = [column for column in others if column.values and column.word not in _NO_LABEL_COLUMNS]
    labels = find_labels(others, guesses, request.choice, path)
    long_rows = {at for at, row in enumerate(sheet.body) if _width(row.cells) > width} if labels.origin else set()
    names = _without_cut_labels(labels, long_rows, len(sheet.body))

    written = [row[sheet.path_column] for row in sheet.body]
    cells = list(map(without_page, written))
    origin = f"{labels.origin} of {path}"
    warnings = [*_row_warnings(path, sheet, long_rows), *splits.warnings]
    if sheet.base is None:
        own_kind = kind_of(title) or kind_of(Path(path).name)
        kinds = [kind_of(cell) for cell in splits.column.cells] if splits.column else [own_kind] * len(cells)
        found = index.resolve([Mention(*row) for row in zip(cells, kinds, names, strict=True)], path)
        folder = os.path.commonpath({os.path.dirname(image) for image in found if image} or {""})
        images = [image or os.path.join(folder, cell) for image, cell in zip(found, cells, strict=True)]
        if folder not in ("", os.path.dirname(path)):
            origin += f", for the images in {folder}"
        warnings += _warnings_of_namesakes(path, cells, found)
    else:
        images = [locate(cell, sheet.base) for cell in cells]

    items: list[Item] = []
    other_items: list[Item] = []
    for row, (image, name) in enumerate(zip(images, names, strict=True)):
        page = written[row].removeprefix(cells[row])
        other_cells = {column.word: column.cells[row] for column in columns if column.is_titled}
        (items if splits.keeps(row) else other_items).append(FileItem(image + page, name, columns=other_cells or None))
    return Table(
        path,
        items,
        other_items,
        splits=splits.serving,
        origins=[origin] if labels.origin else [],
        is_guess=labels.is_guess,
        warnings=warnings,
        label_warnings=list(labels.warnings),
    )


def _columns(sheet: Sheet, width: int) -> list[Column]:
    """Return all but the paths. A column without a title, beside others that have one, is a data frame's index."""
    columns = []
    for at in range(width):
        title = sheet.header[at] if sheet.header else f"column {at + 1}"
        if title and at != sheet.path_column:
            columns.append(Column(title, [row[at] for row in sheet.body], is_titled=bool(sheet.header)))
    return columns


def _width(cells: list[str]) -> int:
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _usual_width(sheet: Sheet) -> int:
    """Rows that hold only a path lack their label, and say nothing of the others."""
    widths = sorted(_width(row.cells) for row in sheet.body)
    counts = Counter(width for width in widths if width > 1)
    return counts.most_common(1)[0][0] if counts else 1


def _without_cut_labels(labels: Labels, long_rows: set[int], rows: int) -> list[str | None]:
    """A delimiter in a label cuts it short. So a row with surplus cells may not bring a class of its own."""
    names = [labels.of_row(row) for row in range(rows)]
    whole = {name for row, name in enumerate(names) if row not in long_rows} or set(names)
    return [name if name in whole else None for name in names]


def _row_warnings(path: str, sheet: Sheet, long_rows: set[int]) -> list[str]:
    warnings = []
    if sheet.skipped_lines:
        lines = listing(map(str, sheet.skipped_lines))
        warnings.append(f"Skipping the rows of {path} that name no image file: line {lines}.")
    if long_rows:
        lines = listing(str(sheet.body[row].line) for row in sorted(long_rows))
        warnings.append(
            f"{len(long_rows):,} rows of {path} have more cells than it has columns: line {lines}. "
            "Put quotation marks around a cell that holds the delimiter."
        )
    rounded = [row[sheet.path_column] for row in sheet.body if _ROUNDED_ID.fullmatch(row[sheet.path_column])]
    if rounded:
        warnings.append(
            f"A spreadsheet has rounded {len(rounded):,} of the ids in {path}, such as {rounded[0]}, so their images "
            "can't be found. Export the table again, with that column formatted as text."
        )
    return warnings


def _warnings_of_namesakes(path: str, cells: list[str], found: list[str | None]) -> list[str]:
    """Another image may have the name of one that was deleted."""
    pairs = [(cell, image) for cell, image in zip(cells, found, strict=True) if image]
    namesakes = [f"{image} for {cell}" for cell, image in pairs if shares_only_its_name(cell, image)]
    if not namesakes:
        return []
    return [
        f"{len(namesakes):,} images of {path} are not where it says, and were found by their names alone: "
        f"{listing(namesakes, 1)}. Check that they are the same images."
    ]
