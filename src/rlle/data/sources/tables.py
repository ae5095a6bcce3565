"""Tables of image paths and labels, as spreadsheets and people save them."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlle.data.items import FileItem, Item
from rlle.data.sources.base import LABEL_COLUMNS, Split, is_image_name, split_named
from rlle.errors import InputError, listing
from rlle.runtime.events import log
from rlle.runtime.text import read_text

MAX_TABLE_BYTES = 1 << 30

_DELIMITERS = ("\t", ";", ",", "|")
_PATH_COLUMNS = ("path", "image_path", "file_path", "filepath", "file", "file_name", "filename", "image", "img")
_SPLIT_COLUMNS = ("split", "set", "subset")
_SAMPLED_CHARACTERS = 1 << 16
_SAMPLED_ROWS = 50


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(text: str, delimiter: str) -> list[Row]:
    """Return the rows that are not blank, with their cells trimmed."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = (Row(reader.line_num, [_trimmed(cell) for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def header_word(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.casefold()).strip("_#*:")


def table_items(path: str, split: Split | None) -> list[Item]:
    """List the images that a CSV or TSV file names, in its order."""
    text = read_text(Path(path), kind="label table", limit=MAX_TABLE_BYTES)
    try:
        rows = read_rows(text, max(_DELIMITERS, key=lambda mark: _fit(text[:_SAMPLED_CHARACTERS], mark)))
    except csv.Error as error:
        raise InputError(f"{path} is not a well-formed table: {error}. Is a quotation mark left open?") from error
    for row in rows:
        if any(is_image_name(part) for cell in row.cells if "\n" in cell for part in re.split("[\t;,|\n]", cell)):
            raise InputError(f"{path}, up to line {row.line}: a quotation mark is left open, and swallows rows.")
    first = next((at for at, row in enumerate(rows) if any(map(_names_image, row.cells))), None)
    if first is None:
        raise InputError(f"{path} names no image files. One column must hold paths, such as cats/1.jpg.")
    body = rows[first:]
    header = _header(rows[:first], body)
    path_column = _path_column(header, body)
    label_column = _label_column(path, header, body, path_column)
    body = _without_notes(path, body, header, path_column)
    body = _of_split(path, body, header, split)
    locate = _locator(path, [row[path_column] for row in body[:_SAMPLED_ROWS]])
    return [
        FileItem(locate(row[path_column]), None if label_column is None else row[label_column] or None) for row in body
    ]


def _trimmed(cell: str) -> str:
    # Pasting brings invisible characters, and Excel keeps leading zeros by writing ="007".
    cell = cell.strip().strip("\u200b\ufeff\u200e\u200f\u202a\u202c").strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _names_image(cell: str) -> bool:
    return is_image_name(cell) and not cell.startswith("#")


def _fit(sample: str, delimiter: str) -> tuple[int, int]:
    """Rate a delimiter by the rows in which it sets off an image's path, then by how many of them it splits alike."""
    try:
        rows = [row for row in read_rows(sample, delimiter) if any(map(is_image_name, row.cells))]
    except csv.Error:
        return (0, 0)
    widths = Counter(len(row.cells) for row in rows)
    width, alike = widths.most_common(1)[0] if rows else (0, 0)
    return (len(rows), alike if width > 1 else 0)


def _header(above: list[Row], body: list[Row]) -> list[str]:
    """Pick the header from the rows above the data, which may also hold titles and notes."""
    known = {*_PATH_COLUMNS, *LABEL_COLUMNS}
    candidates = [[header_word(cell) for cell in row.cells] for row in reversed(above)]
    filled = sum(map(bool, body[0].cells))
    by_name = (words for words in candidates if known & set(words))
    by_width = (words for words in candidates if sum(map(bool, words)) >= max(2, filled))
    return next(by_name, None) or next(by_width, [])


def _named_column(header: list[str], names: tuple[str, ...]) -> int | None:
    return next((header.index(name) for name in names if name in header), None)


def _path_column(header: list[str], body: list[Row]) -> int:
    counts = Counter(at for row in body[:_SAMPLED_ROWS] for at, cell in enumerate(row.cells) if is_image_name(cell))
    named = _named_column([word if at in counts else "" for at, word in enumerate(header)], _PATH_COLUMNS)
    return counts.most_common(1)[0][0] if named is None else named


def _label_column(path: str, header: list[str], body: list[Row], path_column: int) -> int | None:
    if (named := _named_column(header, LABEL_COLUMNS)) is not None:
        return named
    filled = {at for row in body if is_image_name(row[path_column]) for at, cell in enumerate(row.cells) if cell}
    # A column without a title, beside others that have one, is a data frame's index.
    titled = [at for at, word in enumerate(header) if word and word not in (*_SPLIT_COLUMNS, "id", "index")]
    others = sorted((filled & set(titled) if header else filled) - {path_column})
    if len(others) > 1:
        titles = listing(header[at] if header else f"column {at + 1}" for at in others)
        log.warning("%s is read without labels: they could be in %s. Give one the header `label`.", path, titles)
    return others[0] if len(others) == 1 else None


def _without_notes(path: str, body: list[Row], header: list[str], path_column: int) -> list[Row]:
    """Drop comments and repeated headers, and name any other row that has no image."""
    kept, skipped = [], []
    for row in body:
        cell = row[path_column]
        if row[0].startswith("#") and not (Path(path).parent / cell).is_file():
            continue
        if is_image_name(cell) or (cell and os.path.isfile(Path(path).parent / cell)):  # noqa: PTH113
            kept.append(row)
        elif [header_word(each) for each in row.cells] != header:
            skipped.append(str(row.line))
    if skipped:
        log.warning("Skipping the rows of %s that name no image file: line %s.", path, listing(skipped))
    return kept


def _of_split(path: str, body: list[Row], header: list[str], split: Split | None) -> list[Row]:
    column = _named_column(header, _SPLIT_COLUMNS)
    if column is None or not split or not (part := split_named({row[column].lower() for row in body}, split)):
        return body
    log.info("%s holds splits: using the rows of %s.", path, part)
    return [row for row in body if row[column].lower() == part]


def _locator(table: str, sample: list[str]) -> Callable[[str], str]:
    """Paths start from the table's folder, or from the working folder if more of them are found there."""

    def locate(cell: str, base: str) -> str:
        plain = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
        spellings = [plain, cell, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]
        paths = [os.path.join(base, spelling) for spelling in dict.fromkeys(spellings)]  # noqa: PTH118
        return paths[0] if len(paths) == 1 else next(filter(os.path.lexists, paths), paths[0])

    bases = (os.path.dirname(table), "")  # noqa: PTH120
    base = max(bases, key=lambda base: sum(os.path.lexists(locate(cell, base)) for cell in sample))
    return lambda cell: locate(cell, base)
