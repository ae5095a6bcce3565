from typing import Annotated

import typer

import rlle
from rlle.cli import options
from rlle.cli.results import arguments_of, finish_with_report, gate_pending
from rlle.config import DEFAULT_FALSE_ALARM, DEFAULT_LEVEL
from rlle.reports.summaries import drift_summary


def drift(
    context: typer.Context,
    sources: options.Sources,
    model: options.Model = None,
    level: Annotated[
        float, typer.Option(metavar="RATE", help="The share of unchanged batches that may be called drift.")
    ] = DEFAULT_LEVEL,
    novelty: options.NoveltyChoice = None,
    false_alarm: options.FalseAlarm = DEFAULT_FALSE_ALARM,
    output: options.ReportOutput = None,
    bit_depth: options.BitDepth = None,
    resolution: options.Resolution = None,
    device: options.Device = None,
    precision: options.PrecisionChoice = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    skip_unreadable: options.SkipUnreadable = False,
) -> None:
    """Test whether a batch has moved away from the calibration images.

    Exits with 1 if its images are less familiar. A change in the classes' shares alone is reported, and is no drift.
    """
    with gate_pending():
        report = rlle.drift(*sources, **arguments_of(context))
    failures = [f"{report['source']} has drifted (p = {report['p_value']:.2g})."] if report["drift"] else []
    finish_with_report(
        report, drift_summary(report), saved=bool(output), skip_unreadable=skip_unreadable, failures=failures
    )
