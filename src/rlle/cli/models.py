"""The commands that make, change and describe a checkpoint."""

import shlex
import sys
from typing import Annotated, Any

import typer

import rlle
from rlle import settings
from rlle.cli.flags import SkipUnreadable, given, option, switch, with_flags
from rlle.cli.results import finish_with_report
from rlle.cli.terminal import say, show
from rlle.reports.documents import to_json
from rlle.reports.summaries.models import export_summary, finetune_summary, model_summary
from rlle.reports.summaries.teaching import teach_summary

_RECIPE = "Take these settings from a YAML file, or from laptop, gpu or own-classifier. Flags overrule it."
_LESSON = "Labelled images, such as review's labels.csv. The label unknown marks an example of an unknown."
_CALIBRATION_DATA = "In-distribution images that the model never trained on, labelled or not."


@with_flags(settings.FinetuneSettings)
def finetune(
    recipe: Annotated[str | None, option("--recipe", help=_RECIPE, metavar="FILE")] = None,
    skip_unreadable: SkipUnreadable = False,
    **options: Any,
) -> None:
    """Train and calibrate a model that can say "unknown".

    The heads learn to agree on --data, and to disagree on the --repulsion images.
    """
    report = rlle.finetune(recipe=recipe, **given(options))
    finish_with_report(report, finetune_summary(report), saved=bool(options["report"]), skip_unreadable=skip_unreadable)


@with_flags(settings.TeachSettings)
def teach(
    sources: Annotated[list[str] | None, typer.Argument(metavar="SRC", help=_LESSON)] = None,
    skip_unreadable: SkipUnreadable = False,
    **options: Any,
) -> None:
    """Add images, corrections, classes or unknowns to a model, or forget images.

    The backbone stays as it is. What the model was taught earlier is kept.
    """
    report = rlle.teach(*sources or (), **given(options))
    finish_with_report(report, teach_summary(report), saved=bool(options["report"]), skip_unreadable=skip_unreadable)


@with_flags(settings.CalibrateSettings)
def calibrate(
    data: Annotated[str, option("--data", help=_CALIBRATION_DATA, metavar="SRC")],
    skip_unreadable: SkipUnreadable = False,
    **options: Any,
) -> None:
    """Set the thresholds again, on images from where the model runs.

    No weight changes. With labels, the temperature and the label sets are fitted again too; without, they stay.
    --false-alarm and --coverage only check that there are enough images; they are not stored.
    """
    report = rlle.calibrate(data, **given(options))
    finish_with_report(report, finetune_summary(report), saved=bool(options["report"]), skip_unreadable=skip_unreadable)


@with_flags(settings.AttachSettings)
def attach(**options: Any) -> None:
    """Put heads on a classifier, keeping its predictions.

    The result gives labels at once. For verdicts, train its heads with `rlle finetune`.
    """
    model = rlle.attach(**given(options))
    show(model_summary(model))
    command = f"rlle finetune --model {shlex.quote(model['path'])} --data TRAIN --val UNSEEN"
    say("note", f"For verdicts, run `{command}`, where the network never trained on UNSEEN. No label will change.")


@with_flags(settings.ExportSettings)
def export(**options: Any) -> None:
    """Write the model as one ONNX file, or as a checkpoint to hand on.

    An ONNX file is saved only once ONNX Runtime has given the same scores with it. FILE.safetensors scores as the model
    does, and has no table of images.
    """
    show(export_summary(rlle.export(**given(options))))


def info(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="The checkpoint.", show_default=settings.DEFAULT_CHECKPOINT)
    ] = None,
    json: Annotated[bool, switch("--json", "Print everything, as JSON.")] = False,
) -> None:
    """Show what a checkpoint holds."""
    model = rlle.info(file)
    if json:
        sys.stdout.write(to_json(model))
    else:
        show(model_summary(model), result=True)
