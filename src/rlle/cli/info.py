import sys
from typing import Annotated

import typer

import rlle
from rlle.cli.options import DEFAULT_CHECKPOINT, switch
from rlle.cli.terminal import show
from rlle.reports.documents import to_json
from rlle.reports.summaries import model_summary


def info(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="The checkpoint.", show_default=DEFAULT_CHECKPOINT)
    ] = None,
    json: Annotated[bool, switch("--json", "Print everything, as JSON.")] = False,
) -> None:
    """Show what a checkpoint holds."""
    model = rlle.info(file)
    if json:
        sys.stdout.write(to_json(model))
    else:
        show(model_summary(model), result=True)
