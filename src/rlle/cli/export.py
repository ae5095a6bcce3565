from typing import Annotated

import typer

import rlle
from rlle.cli import options
from rlle.cli.options import option
from rlle.cli.results import arguments_of
from rlle.cli.terminal import show
from rlle.config import DEFAULT_COVERAGE
from rlle.reports.summaries import export_summary


def export(
    context: typer.Context,
    output: Annotated[str, option("-o", "--output", help="Where to save the ONNX file.", metavar="FILE")],
    model: options.Model = None,
    novelty: options.NoveltyChoice = None,
    coverage: options.Coverage = DEFAULT_COVERAGE,
) -> None:
    """Write the model as one ONNX file, from pixels to p-values.

    It is saved only once ONNX Runtime has given the same scores with it.
    """
    show(export_summary(rlle.export(**arguments_of(context))))
