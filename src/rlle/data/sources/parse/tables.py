"""The rows and cells of a table, as spreadsheets, programs and people save them."""

import csv
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rlle.data.images.formats import IMAGE_SUFFIXES
from rlle.data.sources.parse.columns import only_element
from rlle.data.sources.parse.parquet import read_records
from rlle.errors import EmptySourceError, InputError, first_line
from rlle.runtime.files import decode_text

MAX_TABLE_BYTES = 1 << 30
DELIMITERS = ("\t", ";", ",", "|")
SAMPLED_ROWS = 100

_PATH_THEN_LABEL = re.compile(rf"""([^"].*?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})) +(.*)""", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Dialect:
    """One way to cut a file into cells. Only the images that it names can tell which is right."""

    sample: list[Row]
    rows: Callable[[], list[Row]]
    is_spaced: bool = False


@dataclass(frozen=True)
class TableFile:
    sheets: dict[str, list[Dialect]]
    """A workbook's sheets by their names. Any other table is one sheet, whose name is empty."""
    warnings: tuple[str, ...] = ()


def read_rows(text: str, delimiter: str, source: str) -> list[Row]:
    """Return the rows that are not blank, with their cells trimmed."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [_trimmed(cell) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{source}, line {reader.line_num}: {error}. Is a quotation mark left open?") from error
    return [row for row in rows if any(row.cells)]


def read_table_file(data: bytes, source: str) -> TableFile:
    suffix = source.rpartition(".")[2].lower()
    if suffix in ("xlsx", "xlsm", "xls", "ods"):
        return TableFile({name: _only(rows) for name, rows in _workbook(data, source).items()})
    if suffix == "parquet":
        records = dict(enumerate(read_records(data, source), 1))
        return TableFile({"": _only(_record_rows(records))})
    text = decode_text(data, source, kind="label table")
    dialects = _only(_json_rows(text.content, source)) if suffix == "jsonl" else _text_dialects(text.content, source)
    return TableFile({"": dialects}, text.warnings)


def _text_dialects(text: str, source: str) -> list[Dialect]:
    sample = "\n".join(text.split("\n", SAMPLED_ROWS)[:SAMPLED_ROWS])
    dialects = []
    for delimiter in DELIMITERS:
        read = partial(read_rows, delimiter=delimiter, source=source)
        dialects.append(Dialect(read(sample), partial(read, text)))
    for read_spaced in (_listed_rows, partial(read_rows, delimiter=" ", source=source)):
        dialects.append(Dialect(read_spaced(sample), partial(read_spaced, text), is_spaced=True))
    return dialects


def _only(rows: list[Row]) -> list[Dialect]:
    rows = [row for row in rows if any(row.cells)]
    return [Dialect(rows[:SAMPLED_ROWS], lambda: rows)]


def _trimmed(cell: str) -> str:
    # Pasting brings invisible characters, and Excel keeps leading zeros by writing ="007".
    cell = cell.strip().strip("\0\u200b\ufeff\u200e\u200f\u202a\u202c").strip()
    if re.match("'[-+=@]", cell):  # The apostrophe kept a spreadsheet from taking the text for a formula.
        return cell[1:]
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _listed_rows(text: str) -> list[Row]:
    """Read `path label` lines, in which both may hold spaces. Several numbers are several cells."""
    rows = []
    for number, line in enumerate(map(_trimmed, text.split("\n")), 1):
        match = _PATH_THEN_LABEL.fullmatch(line)
        path, *rest = match.groups() if match else line.split(None, 1) or [""]
        if rest and re.fullmatch(r"(\S+ +)?[-\d. ]+", rest[0]) and not re.fullmatch(r"[^\W\d]\S* +\S+", rest[0]):
            rest = rest[0].split()
        rows.append(Row(number, [path, *(cell.strip('"') for cell in rest)]))
    return [row for row in rows if any(row.cells)]


def _text(value: object) -> str:
    value = only_element(value)
    return "" if value is None else _trimmed(str(value))


def _workbook(data: bytes, source: str) -> dict[str, list[Row]]:
    from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported, SheetVisibleEnum

    sheets = {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for name in (each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible):
            try:
                sheet = book.get_sheet_by_name(name, load_merged_cells=True)
                merged = sheet.merged_cell_ranges or []
            except MergedCellsNotSupported:  # OpenDocument.
                sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
            grid = sheet.to_python(skip_empty_area=False)
            for (top, left), (bottom, _) in merged:  # One label may span several rows.
                for cells in grid[top + 1 : bottom + 1]:
                    cells[left : left + 1] = grid[top][left : left + 1]
            sheets[name] = [Row(line, list(map(_sheet_text, cells))) for line, cells in enumerate(grid, 1)]
    except CalamineError as error:
        raise InputError(f"Can't read the spreadsheet {source}: {first_line(error)}. Save it again.") from error
    return sheets


def _sheet_text(value: object) -> str:
    # A sheet stores every number as a float.
    return _text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _json_rows(text: str, source: str) -> list[Row]:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records[number] = dict(json.loads(line)) if line.strip() else {}
        except (ValueError, TypeError, RecursionError) as error:
            failure = InputError if any(records.values()) else EmptySourceError
            raise failure(f"{source}, line {number}, is no JSON object. Write one object on each line.") from error
    return _record_rows(records)


def _record_rows(records: dict[int, dict[str, object]]) -> list[Row]:
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = (Row(number, [_text(record.get(key)) for key in keys]) for number, record in records.items())
    return [Row(0, list(map(_text, keys))), *rows]
