"""The names of a classifier's outputs."""

import ast
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlle.data.names import canonical
from rlle.data.sources.parse.columns import LABEL_COLUMNS, header_word
from rlle.data.sources.parse.tables import DELIMITERS, Row, read_rows
from rlle.errors import InputError, listing
from rlle.runtime.files import read_text

_MAX_CLASS_LIST_BYTES = 16 << 20
_HEADERS = (*LABEL_COLUMNS, "classes", "class_names", "name", "names")
_NUMBER_HEADERS = ("id", "idx", "index", "number", "no", "nr", "code", "output")
_JSON_KEYS = ("id2label", "class_to_idx", "label_names", *_HEADERS)


def read_class_list(path: Path) -> str:
    """Read the file now, so that a wrong path is refused before a backbone is downloaded."""
    return read_text(path, kind="class list", limit=_MAX_CLASS_LIST_BYTES)


def parse_class_list(text: str, outputs: int, source: str) -> list[str]:
    """Return one name per output, from JSON, plain lines, or a spreadsheet's column that may be numbered."""
    header, names = "", _from_json(text.strip(), source)
    if names is None:
        tables = (_column(text, delimiter, outputs, source) for delimiter in DELIMITERS if delimiter in text)
        # Names may hold commas themselves, so lines that are no table stay whole.
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        header, names = next(filter(None, tables), None) or _column(text, "\0", outputs, source) or ("", lines)
    if len(names) != outputs:
        advice = "List one name per line for each output, in order."
        if header and len(names) == outputs - 1:
            advice = f"'{header}' was taken for a header. If it is a class, put the line 'name' above it."
        raise InputError(f"{source} lists {len(names)} classes, and the classifier has {outputs}. {advice}")
    names = list(map(canonical, names))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source} lists {listing(repeated)} more than once. Give each class its own name.")
    return names


def made_unique(names: Sequence[str]) -> list[str]:
    """Tell apart the repeated names of a pretrained classifier, by their position."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _from_json(text: str, source: str) -> list[str] | None:
    """Read a list of names, or a mapping between names and outputs, as JSON or as Python prints it."""
    saved: Any = None
    for parse in (json.loads, ast.literal_eval) if text.startswith(("[", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            saved = parse(text) if saved is None else saved
    if saved is None and not text.startswith("{") and not source.lower().endswith(".json"):
        return None
    if isinstance(saved, dict):
        saved = next((saved[key] for key in _JSON_KEYS if isinstance(saved.get(key), list | dict)), saved)
    if isinstance(saved, list) and all(isinstance(name, str | int) for name in saved):
        return [str(name) for name in saved]
    if isinstance(saved, dict) and all(isinstance(each, str | int) for each in saved.values()):
        by_name = all(isinstance(name, str) and isinstance(index, int) for name, index in saved.items())
        pairs = [[str(key), str(value)] for key, value in saved.items()]
        for at in (1, 0) if by_name else (0, 1):
            if all(pair[at].isdecimal() for pair in pairs):
                return _in_order(pairs, at, source)
    raise InputError(f"""{source} is no class list in JSON. Write ["cat", "dog"] or {{"cat": 0, "dog": 1}}.""")


def _column(text: str, delimiter: str, outputs: int, source: str) -> tuple[str, list[str]] | None:
    """Return the header, which may be empty, and the names. Return None if `delimiter` makes no such table."""
    table = read_rows(text, delimiter, source)
    rows = [[cell for cell in row.cells if cell] for row in table]
    # A title may come first, if the right number of rows follow the header.
    start = next((at for at in (len(rows) - outputs, 1) if 0 < at <= len(rows) and _is_header(rows[at - 1])), 0)
    header, body = rows[start - 1] if start else [], rows[start:]
    if len(header) > 1 and (names := _by_header(table[start - 1].cells, table[start:], source)):
        return "", names
    if all(len(cells) == 1 for cells in body):
        return ", ".join(header), [name for (name,) in body]
    numeric = [at for at in (0, 1) if all(len(cells) == 2 and cells[at].isdecimal() for cells in body)]
    if not numeric:
        return None

    def looks_like_names(at: int) -> tuple[bool, bool]:
        numbers = [int(cells[at]) for cells in body]
        return len(header) == 2 and header_word(header[at]) in _HEADERS, numbers != sorted(numbers)

    # The names may be numbers too.
    return ", ".join(header), _in_order(body, min(numeric, key=looks_like_names), source)


def _by_header(header: list[str], body: list[Row], source: str) -> list[str] | None:
    """Take the column that is headed as names, if it holds words. Another one may number them."""
    words = list(map(header_word, header))
    numeric = [at for at in range(len(words)) if all(row[at].isdecimal() for row in body)]
    if (column := next((at for at, word in enumerate(words) if word in _HEADERS and at not in numeric), None)) is None:
        return None
    if blank := [str(row.line) for row in body if not row[column]]:
        raise InputError(f"{source} has no name in line {listing(blank)}. Name every class.")
    for at in numeric:
        # A column of counts says nothing of the order.
        counts_up = sorted(int(row[at]) for row in body) in (list(range(len(body))), list(range(1, len(body) + 1)))
        if counts_up or words[at] in _HEADERS or words[at].endswith(_NUMBER_HEADERS):
            return _in_order([[row[at], row[column]] for row in body], 0, source)
    return [row[column] for row in body]


def _is_header(cells: list[str]) -> bool:
    return any(header_word(cell) in _HEADERS for cell in cells) and not any(map(str.isdecimal, cells))


def _in_order(pairs: list[list[str]], at: int, source: str) -> list[str]:
    """Sort the names by the numbers that stand beside them, in the column `at`."""
    if repeated := [str(number) for number, count in Counter(int(pair[at]) for pair in pairs).items() if count > 1]:
        raise InputError(f"{source} gives several classes the number {listing(repeated)}. Number each output once.")
    return [pair[1 - at] for pair in sorted(pairs, key=lambda pair: int(pair[at]))]
