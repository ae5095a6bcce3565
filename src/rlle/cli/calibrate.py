from typing import Annotated

import typer

import rlle
from rlle.cli import options
from rlle.cli.options import option, switch
from rlle.cli.results import arguments_of, finish_with_report
from rlle.config import DEFAULT_FALSE_ALARM
from rlle.reports.summaries import finetune_summary


def calibrate(
    context: typer.Context,
    data: Annotated[
        str, option("--data", help="In-distribution images that it never trained on, labelled or not.", metavar="SRC")
    ],
    unlabelled: Annotated[bool, switch("--unlabelled", "Ignore labels: the subfolders are not classes.")] = False,
    model: options.Model = None,
    novelty: options.NoveltyChoice = None,
    false_alarm: Annotated[
        float, typer.Option(metavar="RATE", help="Check that the images suffice for this rate. It is not stored.")
    ] = DEFAULT_FALSE_ALARM,
    output: options.CheckpointOutput = None,
    report: options.Report = None,
    bit_depth: options.BitDepth = None,
    resolution: options.Resolution = None,
    device: options.Device = None,
    precision: options.PrecisionChoice = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    skip_unreadable: options.SkipUnreadable = False,
) -> None:
    """Set the thresholds again, on images from where the model runs.

    No weight changes. With labels, the temperature and the label sets are fitted again too.
    """
    result = rlle.calibrate(**arguments_of(context))
    finish_with_report(result, finetune_summary(result), saved=bool(report), skip_unreadable=skip_unreadable)
