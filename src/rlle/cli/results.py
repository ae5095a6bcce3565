"""How commands end."""

import sys

import typer
from rich.console import RenderableType

from rlle.cli.terminal import say, show
from rlle.reports.documents import Document, to_json

UNREADABLE_FILES = 3


def finish_with_report(report: Document, summary: RenderableType, *, saved: bool, skip_unreadable: bool) -> None:
    """Show the summary. The JSON goes down the pipe, unless it was saved or there is no pipe."""
    show(summary)
    if not saved and not sys.stdout.isatty():
        sys.stdout.write(to_json(report))
    finish(len(report["unreadable"]), skip_unreadable)


def finish(unreadable: int, skip_unreadable: bool) -> None:
    if unreadable and not skip_unreadable:
        files = "1 file" if unreadable == 1 else f"{unreadable:,} files"
        say("warning", f"{files} could not be read. To exit with 0 all the same, add --skip-unreadable.")
        raise typer.Exit(UNREADABLE_FILES)
