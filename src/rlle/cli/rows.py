"""Where rows go, and in which format."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TextIO

import rlle
from rlle.cli.terminal import say
from rlle.reports.formats import WRITERS, Format, Layout, RowWriter, wants_colour
from rlle.reports.rows import Score
from rlle.runtime.files import atomic_write
from rlle.runtime.ranks import ranks


@contextmanager
def row_output(output: str | None, format: Format | None, model: str | None, *, top_k: bool) -> Iterator[RowWriter]:
    """Yield the function that writes one row. A file appears only if the block ends without an error."""
    on_terminal = not output and sys.stdout.isatty()
    chosen = format or ("table" if on_terminal else "csv" if (output or "").lower().endswith(".csv") else "jsonl")
    layout = Layout(rlle.info(model)["classes"], top_k, on_terminal and wants_colour(sys.stdout))
    with _destination(output) as stream:
        writer = cache(lambda: WRITERS[chosen](stream, layout))  # No header before the input has proved usable.

        def write(row: Score) -> None:
            writer()(row)
            stream.flush()
            if row.error and not (on_terminal and chosen == "table"):
                say("warning", f"Can't read {row.path}: {row.error}.")

        yield write


@contextmanager
def _destination(output: str | None) -> Iterator[TextIO]:
    if not output or not ranks().leads:
        yield sys.stdout
        return
    with atomic_write(Path(output)) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        try:
            yield text
        finally:
            text.detach()
