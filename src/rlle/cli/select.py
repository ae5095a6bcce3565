from typing import Annotated

import typer

import rlle
from rlle.cli import options
from rlle.cli.options import option
from rlle.cli.results import arguments_of, finish
from rlle.cli.rows import row_output
from rlle.config import DEFAULT_COVERAGE, DEFAULT_FALSE_ALARM, model_path
from rlle.runtime.files import check_outputs


def select(
    context: typer.Context,
    sources: options.Sources,
    n: Annotated[int, option("-n", help="How many images to pick.", metavar="N")],
    model: options.Model = None,
    format: options.RowFormat = None,
    false_alarm: options.FalseAlarm = DEFAULT_FALSE_ALARM,
    coverage: options.Coverage = DEFAULT_COVERAGE,
    top_k: options.TopK = None,
    output: options.RowOutput = None,
    bit_depth: options.BitDepth = None,
    resolution: options.Resolution = None,
    device: options.Device = None,
    precision: options.PrecisionChoice = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    skip_unreadable: options.SkipUnreadable = False,
) -> None:
    """Pick the images most worth labelling next.

    They are those on which the heads disagree most, without near-copies, as rows like those of `rlle score`.
    """
    check_outputs([output], inputs=[model_path(model), *sources])
    rows = rlle.select(*sources, **arguments_of(context, "format", "output"))
    with row_output(output, format, model, top_k=bool(top_k)) as write:
        for row in rows:
            if not row.error:
                write(row)
    finish(sum(bool(row.error) for row in rows), skip_unreadable)
