"""How commands hand over to a workflow, and how they end."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import RenderableType

from rlle.cli.terminal import discard_output, say, show
from rlle.errors import RlleError
from rlle.reports.documents import Document, to_json

GATE_FAILED, UNREADABLE_FILES = 1, 3


def arguments_of(context: typer.Context, *own: str) -> dict[str, Any]:
    """Return the options for the workflow: all but those that the command handles itself.

    A switch that is off, or a list that is empty, was not given, and must not overrule a recipe.
    """
    return {
        name: value
        for name, value in context.params.items()
        if name not in ("sources", "skip_unreadable", *own) and value is not False and value not in (None, (), [])
    }


@contextmanager
def gate_pending(gated: bool = True) -> Iterator[None]:
    """A closed pipe usually ends a command with 0. Before a gate's result is known, that would be a pass."""
    try:
        yield
    except BrokenPipeError as error:
        if gated:
            raise RlleError("The output was closed before the gate's result was known.") from error
        raise


def finish_with_report(
    report: Document, summary: RenderableType, *, saved: bool, skip_unreadable: bool, failures: Sequence[str] = ()
) -> None:
    """Show the summary. The JSON goes down the pipe, unless it was saved or there is no pipe."""
    show(summary)
    if not saved and not sys.stdout.isatty():
        try:
            sys.stdout.write(to_json(report))
            sys.stdout.flush()
        except BrokenPipeError:
            if not failures:
                raise
            discard_output()  # A reader that leaves early must not turn a failed gate into a pass.
    finish(len(report["unreadable"]), skip_unreadable, failures)


def finish(unreadable: int, skip_unreadable: bool, failures: Sequence[str] = ()) -> None:
    """End with the exit code for failed gates, else for unreadable files."""
    if unreadable and not skip_unreadable:
        files = "1 file" if unreadable == 1 else f"{unreadable:,} files"
        say("warning", f"{files} could not be read. If that is fine, add --skip-unreadable.")
    for failure in failures:
        say("failed", failure)
    if failures or (unreadable and not skip_unreadable):
        raise typer.Exit(GATE_FAILED if failures else UNREADABLE_FILES)
