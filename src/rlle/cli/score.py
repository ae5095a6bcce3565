import sys
from collections import Counter
from contextlib import closing, nullcontext
from typing import Annotated

import typer

import rlle
from rlle.cli import options
from rlle.cli.options import option
from rlle.cli.results import arguments_of, finish, gate_pending
from rlle.cli.rows import row_output
from rlle.cli.terminal import discard_output
from rlle.config import DEFAULT_COVERAGE, DEFAULT_FALSE_ALARM, Runtime, ScoreSettings, model_path
from rlle.errors import InputError
from rlle.runtime.events import listening
from rlle.runtime.files import check_outputs
from rlle.runtime.ranks import ranks


def score(
    context: typer.Context,
    sources: options.Sources,
    model: options.Model = None,
    format: options.RowFormat = None,
    novelty: options.NoveltyChoice = None,
    false_alarm: options.FalseAlarm = DEFAULT_FALSE_ALARM,
    coverage: options.Coverage = DEFAULT_COVERAGE,
    top_k: options.TopK = None,
    max_unknown: Annotated[
        float | None,
        option("--max-unknown", help="Exit with 1 if more than this share, 0 to 1, is unknown.", metavar="SHARE"),
    ] = None,
    shard: Annotated[
        str | None, option("--shard", help="Score every Nth image only, from the Ith; I counts from 0.", metavar="I/N")
    ] = None,
    output: options.RowOutput = None,
    bit_depth: options.BitDepth = None,
    resolution: options.Resolution = None,
    runtime: Annotated[
        Runtime | None,
        option(
            "--runtime", help="What runs the backbone. openvino is an extra.", panel=options.RUNNING, default="torch"
        ),
    ] = None,
    device: options.Device = None,
    precision: options.PrecisionChoice = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    skip_unreadable: options.SkipUnreadable = False,
) -> None:
    """Give each image a label, its uncertainty and a verdict.

    The verdict is unknown (unlike the training images), ambiguous (no single class fits) or ok.
    """
    check_outputs([output], inputs=[model_path(model), *sources])
    if max_unknown is not None:
        _check_gate(max_unknown, model, false_alarm)
    rows = rlle.score(*sources, **arguments_of(context, "format", "output", "max_unknown"))
    counts: Counter[str | None] = Counter()
    with (
        gate_pending(max_unknown is not None),
        nullcontext() if output or _bar_fits() else listening(None),
        closing(rows),
        row_output(output, format, model, top_k=bool(top_k)) as write,
    ):
        for row in rows:
            counts["error" if row.error else row.verdict] += 1
            try:
                write(row)
            except BrokenPipeError:
                if output or (max_unknown is None and ranks().count == 1):
                    raise
                discard_output()  # A gate never passes in silence, and other ranks count on this one.
        failures = [] if max_unknown is None else _gate_failures(counts, max_unknown)
    finish(counts["error"], skip_unreadable, failures)


def _check_gate(max_unknown: float, model: str | None, false_alarm: float) -> None:
    if not 0 <= max_unknown <= 1:
        raise InputError(f"--max-unknown can't be {max_unknown:g}: it is a share from 0 to 1, such as 0.1.")
    settings, calibration = ScoreSettings.checked({"false_alarm": false_alarm}), rlle.info(model)["calibration"]
    from rlle.workflows.checks import require_verdicts

    require_verdicts(calibration and calibration["images"], settings.false_alarm)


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
    """A bar would tear rows that reach the same terminal, as they may through a pipe."""
    return not sys.stderr.isatty() or (sys.stdout.seekable() and not sys.stdout.isatty())
