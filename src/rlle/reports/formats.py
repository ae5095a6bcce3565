"""Rows as JSON Lines, CSV or a table. Each is written as soon as it arrives."""

import csv
import json
import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TextIO

from rich.cells import cell_len, set_cell_size

from rlle.core.kinds import Kind
from rlle.inference.rows import Score

Format = Literal["jsonl", "csv", "table"]
RowWriter = Callable[[Score], object]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_WIDEST_LABEL, _WIDEST_NARROW_LABEL = 24, 16
_WIDE_TERMINAL = 110  # A narrower one has no room for the two uncertainties.
_COLOURS = {"ok": 32, "ambiguous": 33, "unknown": 35, "error": 31}
# Overrides that would make a terminal show the rest of a line backwards.
_BIDI_CONTROLS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


@dataclass(frozen=True)
class Layout:
    classes: Sequence[str]
    top_k: bool = False
    colour: bool = False
    width: int | None = None
    """Of the terminal, which no line may exceed."""
    row: type[Score] = Score
    """Its fields are the columns of a CSV file."""


def terminal_layout(classes: Sequence[str], top_k: bool = False) -> Layout:
    """Return the layout for standard output."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    return Layout(classes, top_k, wants_colour(sys.stdout), width)


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return "".join(
        repr(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") or character in _BIDI_CONTROLS
        else character
        for character in text
    )


def jsonl_writer(stream: TextIO, layout: Layout) -> RowWriter:
    def write(score: Score) -> None:
        # ASCII, so that any name survives any locale, and control characters are always escaped.
        stream.write(json.dumps(score.to_dict(top_k=layout.top_k), allow_nan=False) + "\n")

    return write


def csv_writer(stream: TextIO, layout: Layout) -> RowWriter:
    writer = csv.writer(stream)
    writer.writerow(layout.row(path="").to_dict(top_k=layout.top_k))
    return lambda score: writer.writerow(
        _csv_cell(field, value) for field, value in score.to_dict(top_k=layout.top_k).items()
    )


def _csv_cell(field: str, value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS) and not re.fullmatch(r"[-+]\d+", value):
        # A spreadsheet would run it. With "./" a path stays text, and still names the same file.
        return ("./" if field == "path" else "'") + value
    return value


def table_writer(stream: TextIO, layout: Layout) -> RowWriter:
    # Widths are fixed before the first row, and the path comes last, so rows can stream.
    narrow = layout.width is not None and layout.width < _WIDE_TERMINAL
    titles: tuple[str, ...]
    titles = ("confidence", "p_value") if narrow else ("confidence", "aleatoric", "epistemic", "p_value")
    if not Kind.of(len(layout.classes)).tells_classes_apart:
        titles = ("novelty", "p_value")
    longest = max(cell_len(printable(name)) for name in layout.classes)
    label_width = max(5, min(_WIDEST_NARROW_LABEL if narrow else _WIDEST_LABEL, longest))

    def line(verdict: str, cells: Sequence[str], path: str, remark: str = "") -> None:
        if layout.width is not None:  # The end of a path says the most. A remark gets what is left, or half.
            room = max(2, layout.width - cell_len("  ".join([f"{verdict:<9}", *cells, ""])))
            remark = _shortened(remark, max(room // 2, room - cell_len(path) - 2))
            path = _shortened(path[::-1], room - cell_len(remark) - 2 * bool(remark))[::-1]
        style = _COLOURS.get(verdict) if layout.colour else None
        first = f"\x1b[{style}m{verdict:<9}\x1b[0m" if style else f"{verdict:<9}"
        stream.write("  ".join(filter(None, [first, *cells, path, remark])) + "\n")

    def write(score: Score) -> None:
        numbers = ((getattr(score, title), len(title)) for title in titles)
        cells = [set_cell_size(_shortened(printable(score.label or "-"), label_width), label_width)]
        cells += [("-" if value is None else f"{value:.3f}").rjust(width) for value, width in numbers]
        verdict = "error" if score.error else score.verdict or "-"
        line(verdict, [] if score.error and layout.width else cells, printable(score.path), printable(_remark(score)))

    line("verdict", ["label".ljust(label_width), *titles], "path")
    return write


def _shortened(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(0, width - 1)) + "…"


def _remark(score: Score) -> str:
    if score.error:
        return f"({score.error})"
    if score.top_k:
        return "(" + ", ".join(f"{name} {share:.2f}" for name, share in score.top_k.items()) + ")"
    if score.verdict == "ambiguous" and score.label_set and score.label_set[1:]:
        return f"(or {', '.join(score.label_set[1:4])}{', …' if len(score.label_set) > 4 else ''})"
    return ""


WRITERS: dict[Format, Callable[[TextIO, Layout], RowWriter]] = {
    "jsonl": jsonl_writer,
    "csv": csv_writer,
    "table": table_writer,
}
