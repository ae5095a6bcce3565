"""The commands that judge images with a trained model."""

import shlex
import sys
from collections import Counter
from contextlib import closing, nullcontext
from typing import Annotated, Any

import typer

import rlle
from rlle import settings
from rlle.cli.flags import RowFormat, RowOutput, SkipUnreadable, Sources, given, option, with_flags
from rlle.cli.results import finish, finish_with_report, gate_pending, row_output
from rlle.cli.terminal import discard_output, say
from rlle.data.outputs import check_outputs
from rlle.errors import InputError
from rlle.reports.gates import parse_gates
from rlle.reports.schema import GateResult
from rlle.reports.summaries.drift import drift_summary
from rlle.reports.summaries.evaluation import evaluation_summary
from rlle.runtime.events import listening
from rlle.runtime.ranks import ranks

_REVIEWED = "The images to pick from. With --labels and no SRC, the model's own training images."


@with_flags(settings.ScoreSettings)
def score(
    sources: Sources,
    format: RowFormat = None,
    output: RowOutput = None,
    max_unknown: Annotated[
        float | None,
        option("--max-unknown", help="Exit with 1 if more than this share, 0 to 1, is unknown.", metavar="SHARE"),
    ] = None,
    skip_unreadable: SkipUnreadable = False,
    **options: Any,
) -> None:
    """Give each image a label, its uncertainty and a verdict.

    The verdict is unknown (unlike the training images), ambiguous (no single class fits) or ok.
    """
    check_outputs([output], inputs=[settings.model_path(options["model"]), *sources])
    if max_unknown is not None:
        _check_gate(max_unknown, settings.ScoreSettings.checked(options))
    rows = rlle.score(*sources, **given(options))
    counts: Counter[str | None] = Counter()
    with (
        gate_pending(max_unknown is not None),
        nullcontext() if output or _bar_fits() else listening(None),
        closing(rows),
        row_output(output, format, options["model"], top_k=bool(options["top_k"])) as write,
    ):
        for row in rows:
            counts["error" if row.error else row.verdict] += 1
            try:
                write(row)
            except BrokenPipeError:
                if output or (max_unknown is None and ranks().count == 1):
                    raise
                discard_output()  # The gate still needs every row, and other ranks wait for this one.
        failures = [] if max_unknown is None else _gate_failures(counts, max_unknown)
    finish(counts["error"], skip_unreadable, failures)


def _check_gate(max_unknown: float, asked: settings.ScoreSettings) -> None:
    from rlle.inference.limits import require_verdicts

    if not 0 <= max_unknown <= 1:
        raise InputError(f"--max-unknown can't be {max_unknown:g}: it is a share from 0 to 1, such as 0.1.")
    calibration = rlle.info(asked.model)["calibration"]
    require_verdicts(calibration["images"] if calibration else 0, asked.false_alarm)


def _gate_failures(counts: Counter[str | None], max_unknown: float) -> list[str]:
    readable, unknown = counts.total() - counts["error"], counts["unknown"]
    if not readable:
        raise InputError("Can't check --max-unknown: no image could be read.")
    if unknown / readable <= max_unknown:
        return []
    return [
        f"{unknown:,} of {readable:,} images ({unknown / readable:.1%}) are unknown: --max-unknown is {max_unknown:g}."
    ]


def _bar_fits() -> bool:
    """A progress bar would garble rows that reach the same terminal, as they may through a pipe."""
    return not sys.stderr.isatty() or (sys.stdout.seekable() and not sys.stdout.isatty())


@with_flags(settings.EvaluateSettings)
def evaluate(
    data: Annotated[str, option("--data", help="Labelled images that the model has not seen.", metavar="SRC")],
    ood: Annotated[
        list[str] | None, option("--ood", help="Images that should be unknown. Repeatable.", metavar="[NAME=]SRC")
    ] = None,
    skip_unreadable: SkipUnreadable = False,
    **options: Any,
) -> None:
    """Measure accuracy, calibration and how well unknowns are caught."""
    with gate_pending(bool(options["require"])):
        report = rlle.evaluate(data, ood=ood or (), **given(options))
    failed = [_failure_of(gate) for gate in report["gates"] if not gate["passed"]]
    summary, saved = evaluation_summary(report), bool(options["output"])
    finish_with_report(report, summary, saved=saved, skip_unreadable=skip_unreadable, failures=failed)


def _failure_of(gate: GateResult) -> str:
    compares_keys = isinstance(parse_gates(gate["expression"])[0].limit, str)
    other = f" against {gate['limit']:.6g}" if compares_keys else ""
    return f"{gate['expression']}, but it is {gate['value']:.6g}{other}."


@with_flags(settings.DriftSettings)
def drift(sources: Sources, skip_unreadable: SkipUnreadable = False, **options: Any) -> None:
    """Test whether a batch has moved away from the calibration images.

    Exits with 1 if its images are less familiar. A change in the classes' shares alone is reported, and is no drift.
    """
    with gate_pending():
        report = rlle.drift(*sources, **given(options))
    failed = [f"{report['source']} has drifted (p = {report['p_value']:.2g})."] if report["drift"] else []
    summary, saved = drift_summary(report), bool(options["output"])
    finish_with_report(report, summary, saved=saved, skip_unreadable=skip_unreadable, failures=failed)


@with_flags(settings.ReviewSettings)
def review(
    sources: Annotated[list[str] | None, typer.Argument(metavar="SRC", help=_REVIEWED)] = None,
    skip_unreadable: SkipUnreadable = False,
    **options: Any,
) -> None:
    """Write a page on which to label the images that the model may have wrong.

    It shows why each was picked, and saves labels.csv for `rlle teach`. Piped, the command also prints their rows.
    """
    rows = rlle.review(*sources or (), **given(options))
    shown, page = [row for row in rows if not row.error], settings.ReviewSettings.checked(given(options)).output
    if not sys.stdout.isatty():
        with row_output(None, None, options["model"], top_k=False) as write:
            for row in shown:
                write(row)
    model = f" --model {shlex.quote(options['model'])}" if options["model"] else ""
    if shown:
        say("note", f"Open {page}, mark its {len(shown)} images, save, and run `rlle teach labels.csv{model}`.")
    finish(len(rows) - len(shown), skip_unreadable)


@with_flags(settings.SelectSettings)
def select(
    sources: Sources,
    format: RowFormat = None,
    output: RowOutput = None,
    skip_unreadable: SkipUnreadable = False,
    **options: Any,
) -> None:
    """Pick the images most worth labelling next.

    It prints the rows of those on which the heads disagree most, as `rlle score` would, and skips near-copies.
    """
    check_outputs([output], inputs=[settings.model_path(options["model"]), *sources])
    rows = rlle.select(*sources, **given(options))
    with row_output(output, format, options["model"], top_k=bool(options["top_k"])) as write:
        for row in rows:
            if not row.error:
                write(row)
    finish(sum(bool(row.error) for row in rows), skip_unreadable)
