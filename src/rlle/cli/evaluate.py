from typing import Annotated

import typer

import rlle
from rlle.cli import options
from rlle.cli.options import option, switch
from rlle.cli.results import arguments_of, finish_with_report, gate_pending
from rlle.config import CORRUPTION_IMAGES, DEFAULT_COVERAGE, DEFAULT_FALSE_ALARM
from rlle.reports.summaries import evaluation_summary

_MORE = "More measurements"


def evaluate(
    context: typer.Context,
    data: Annotated[str, option("--data", help="Labelled images that the model has not seen.", metavar="SRC")],
    ood: Annotated[
        list[str] | None, option("--ood", help="Images that should be unknown. Repeatable.", metavar="[NAME=]SRC")
    ] = None,
    model: options.Model = None,
    novelty: options.NoveltyChoice = None,
    false_alarm: options.FalseAlarm = DEFAULT_FALSE_ALARM,
    coverage: options.Coverage = DEFAULT_COVERAGE,
    require: Annotated[
        list[str] | None,
        option(
            "--require",
            help="Exit with 1 unless this holds, such as 'in_distribution.accuracy>=0.9'. Repeatable.",
            metavar="EXPR",
        ),
    ] = None,
    output: options.ReportOutput = None,
    html: Annotated[str | None, option("--html", help="Save a page with plots and thumbnails.", metavar="FILE")] = None,
    plots: Annotated[str | None, option("--plots", help="Save its plots, as PNG and SVG.", metavar="FOLDER")] = None,
    baselines: Annotated[
        list[str] | None,
        option(
            "--baselines",
            help="Compare with all, or some of: max_softmax, max_logit, entropy, energy, and with --train ddu, "
            "ddu_diagonal, laplace, mahalanobis, knn, vim, fdbd.",
            metavar="NAME,...",
            panel=_MORE,
        ),
    ] = None,
    train: Annotated[
        str | None, option("--train", help="The training images, for the baselines.", metavar="SRC", panel=_MORE)
    ] = None,
    ambiguous: Annotated[
        str | None,
        option("--ambiguous", help="Images between known classes, to tell from --ood.", metavar="SRC", panel=_MORE),
    ] = None,
    corruptions: Annotated[
        bool, switch("--corruptions", "Measure --data under 19 corruptions at 5 severities.", _MORE)
    ] = False,
    corrupted: Annotated[
        str | None,
        option("--corrupted", help="Or read them: cifar10-c, cifar100-c, or a copy.", metavar="SRC", panel=_MORE),
    ] = None,
    corruption_images: Annotated[
        int | None,
        option(
            "--corruption-images",
            help="How many images each of the 95 sets has.",
            metavar="N",
            panel=_MORE,
            default=f"{CORRUPTION_IMAGES}; all with --corrupted",
        ),
    ] = None,
    bit_depth: options.BitDepth = None,
    resolution: options.Resolution = None,
    device: options.Device = None,
    precision: options.PrecisionChoice = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    skip_unreadable: options.SkipUnreadable = False,
) -> None:
    """Measure accuracy, calibration and how well unknowns are caught."""
    with gate_pending(bool(require)):
        report = rlle.evaluate(**arguments_of(context))
    failures = [
        f"{gate['expression']}, but it is {gate['value']:.6g}." for gate in report["gates"] if not gate["passed"]
    ]
    finish_with_report(
        report, evaluation_summary(report), saved=bool(output), skip_unreadable=skip_unreadable, failures=failures
    )
