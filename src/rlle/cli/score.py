import io
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, TextIO

import typer

import rlle
from rlle.cli import options
from rlle.cli.options import option
from rlle.cli.results import finish
from rlle.cli.terminal import say
from rlle.config import DEFAULT_COVERAGE, DEFAULT_FALSE_ALARM, model_path
from rlle.reports.formats import WRITERS, Format, Layout, wants_colour
from rlle.runtime.events import listening
from rlle.runtime.files import atomic_write, check_outputs


def score(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...", help="Folders, files, globs, tables, archives, or - for paths on standard input."
        ),
    ],
    model: options.Model = None,
    format: Annotated[
        Format | None, option("--format", help="How to print the rows.", default="table on a terminal, else jsonl")
    ] = None,
    false_alarm: options.FalseAlarm = DEFAULT_FALSE_ALARM,
    coverage: options.Coverage = DEFAULT_COVERAGE,
    top_k: Annotated[int | None, option("--top-k", help="Add the K most probable classes.", metavar="K")] = None,
    output: Annotated[
        str | None, option("-o", "--output", help="Write the rows here; as CSV if it ends in .csv.", metavar="FILE")
    ] = None,
    bit_depth: options.BitDepth = None,
    device: options.Device = None,
    precision: options.PrecisionChoice = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    skip_unreadable: options.SkipUnreadable = False,
) -> None:
    """Give each image a label, its uncertainty and a verdict.

    The verdict is unknown (unlike the training images), ambiguous (no single class fits) or ok.
    """
    check_outputs([output], inputs=[model_path(model), *sources])
    on_terminal = not output and sys.stdout.isatty()
    if format is None:
        format = "table" if on_terminal else "csv" if (output or "").lower().endswith(".csv") else "jsonl"
    rows = rlle.score(
        *sources,
        model=model,
        false_alarm=false_alarm,
        coverage=coverage,
        top_k=top_k,
        bit_depth=bit_depth,
        device=device,
        precision=precision,
        batch_size=batch_size,
        workers=workers,
    )
    layout = Layout(rlle.info(model)["classes"], bool(top_k), on_terminal and wants_colour(sys.stdout))
    unreadable = 0
    with nullcontext() if output or _bar_fits() else listening(None), closing(rows), _destination(output) as stream:
        write = None
        for row in rows:
            write = write or WRITERS[format](stream, layout)  # No header before the input has proved usable.
            write(row)
            stream.flush()
            if row.error:
                unreadable += 1
                if not (on_terminal and format == "table"):
                    say("warning", f"Can't read {row.path}: {row.error}.")
    finish(unreadable, skip_unreadable)


def _bar_fits() -> bool:
    """A bar would tear rows that reach the same terminal, as they may through a pipe."""
    return not sys.stderr.isatty() or (sys.stdout.seekable() and not sys.stdout.isatty())


@contextmanager
def _destination(output: str | None) -> Iterator[TextIO]:
    if not output:
        yield sys.stdout
        return
    with atomic_write(Path(output)) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        try:
            yield text
        finally:
            text.detach()
