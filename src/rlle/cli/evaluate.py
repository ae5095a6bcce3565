from typing import Annotated, Any

import typer

import rlle
from rlle.cli import options
from rlle.cli.options import option
from rlle.cli.results import finish_with_report
from rlle.config import DEFAULT_COVERAGE, DEFAULT_FALSE_ALARM
from rlle.reports.summaries import evaluation_summary


def evaluate(
    context: typer.Context,
    data: Annotated[str, option("--data", help="Labelled images that the model has not seen.", metavar="SRC")],
    ood: Annotated[
        list[str] | None, option("--ood", help="Images that should be unknown. Repeatable.", metavar="[NAME=]SRC")
    ] = None,
    model: options.Model = None,
    false_alarm: options.FalseAlarm = DEFAULT_FALSE_ALARM,
    coverage: options.Coverage = DEFAULT_COVERAGE,
    output: Annotated[
        str | None, option("-o", "--output", help="Save the JSON report here instead of piping it.", metavar="FILE")
    ] = None,
    bit_depth: options.BitDepth = None,
    device: options.Device = None,
    precision: options.PrecisionChoice = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    skip_unreadable: options.SkipUnreadable = False,
) -> None:
    """Measure accuracy, calibration and how well unknowns are caught."""
    given: dict[str, Any] = {name: value for name, value in context.params.items() if name != "skip_unreadable"}
    given["ood"] = ood or ()
    report = rlle.evaluate(**given)
    finish_with_report(report, evaluation_summary(report), saved=bool(output), skip_unreadable=skip_unreadable)
