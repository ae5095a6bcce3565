"""`rlle calibrate`."""

import time
from dataclasses import replace
from typing import Unpack

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.storage import save_checkpoint
from rlle.checkpoints.table import Role
from rlle.core.kinds import Kind
from rlle.data.labels import class_counts, class_indices, with_label
from rlle.data.listing import listed
from rlle.data.opening import open_source
from rlle.data.outputs import check_checkpoint_output, check_outputs
from rlle.data.sources.base import Source
from rlle.errors import InputError
from rlle.finetuning.data_checks import without_contradictions
from rlle.finetuning.finding import remember_places, remember_source
from rlle.finetuning.grouping import given_groups, groups_by_digest
from rlle.finetuning.patches import keeping_patches, with_measured
from rlle.finetuning.recalibrating import CalibrationSet, offer_images, recalibrate
from rlle.finetuning.replacing import answers_in, check_replacement
from rlle.finetuning.roles import note_strays
from rlle.finetuning.sources import in_fixed_order
from rlle.inference.extractor import Extractor
from rlle.inference.limits import is_training_source, short_of_false_alarm, warn_of_limits
from rlle.inference.scorer import Scorer
from rlle.reports.documents import describe_unreadable, header, write_json
from rlle.reports.evaluation import calibration_section
from rlle.reports.schema import CalibrateReport
from rlle.runtime.events import log
from rlle.runtime.locks import sole_writer
from rlle.settings import DEFAULT_FALSE_ALARM, CalibrateSettings, model_path
from rlle.settings.fields import PathLike
from rlle.settings.keywords import CalibrateOptions


def calibrate(data: PathLike, **options: Unpack[CalibrateOptions]) -> CalibrateReport:
    """Set a model's thresholds again, save it, and report. No weight changes.

    Args:
        data: Images of the model's classes that it never trained on, labelled or not.
        options: The flags of `rlle calibrate`, with underscores for hyphens. The usual ones are `model`, the
            checkpoint to calibrate, and `output`, where to save the result.
    """
    started = time.monotonic()
    settings = CalibrateSettings.checked(options)
    source = open_source(data, "val")
    path = model_path(settings.model)
    output = model_path(settings.output or path)
    check_checkpoint_output(output, model=path, inputs=[data])
    check_outputs([settings.report], inputs=[data, path, output])

    with sole_writer(output):
        scorer = Scorer.from_settings(settings)
        model = scorer.checkpoint
        if output.resolve() != path.resolve():
            check_replacement(output, lambda: answers_in(model.table), is_named=True)
        chosen, strays = _choose_images(source, scorer, settings)
        remember_places(model, path)
        remember_source(model, source.name)
        result = recalibrate(model, chosen, scorer.compute.precision)
        save_checkpoint(result.checkpoint, output)

    warn_of_limits(result.checkpoint, scorer.settings)
    if settings.false_alarm != DEFAULT_FALSE_ALARM:
        log.info("The rate is not stored: give --false-alarm %g to `rlle score` too.", settings.false_alarm)
    trained_on = 0 if scorer.checkpoint.stored_table else None  # Without its table, it can't tell.
    targets = {"false_alarm": settings.false_alarm, "coverage": settings.coverage}
    report: CalibrateReport = {
        **header(result.checkpoint, output, scorer.compute, **targets),
        "calibration": calibration_section(result, scorer.settings, trained_on),
        "strays": strays,
        "unreadable": describe_unreadable(scorer.extractor.reader),
        "seconds": round(time.monotonic() - started, 1),
    }
    write_json(report, settings.report)
    return report


def _choose_images(source: Source, scorer: Scorer, settings: CalibrateSettings) -> tuple[CalibrationSet, list[str]]:
    """Also return the paths of the images that were set aside."""
    model = scorer.checkpoint
    items = listed(in_fixed_order(source), scorer.classes, labelled=not settings.unlabelled)
    if scorer.checkpoint.kind is Kind.ONE_CLASS and not class_counts(items):
        items = with_label(items, scorer.classes[0])
    class_indices(items, scorer.classes, source.name)
    _require_enough(len(items), source.name, settings)
    _warn_of_doubts(scorer.checkpoint, source.name)
    named = given_groups(items, settings.groups, source.name) if settings.groups else None
    if named:
        _warn_of_unknown_groups(scorer.checkpoint)

    extractor = Extractor(model.classifier, scorer.compute, None, scorer.extractor.reader)
    read = keeping_patches(extractor) if model.bank else extractor.extract
    features = without_contradictions(read(items, "Calibration images").require_any(source.name))
    groups = groups_by_digest([features], named) if named else {}
    chosen = offer_images(scorer.checkpoint, features, groups, source.name, scorer.compute.precision)
    if not chosen.rows:
        raise InputError(f"The model has trained on every image of {source.name}, or on its group. Name other images.")
    if model.bank:
        chosen = replace(chosen, table=with_measured(model, chosen.table, chosen.rows, extractor))
    _require_enough(len(chosen.rows), source.name, settings)
    strays = [row.item.path for row in chosen.table.having(Role.STRAY) if row.item]
    note_strays(strays)
    return chosen, strays


def _require_enough(count: int, source: str, settings: CalibrateSettings) -> None:
    lack = short_of_false_alarm(count, settings.false_alarm, source)
    if lack:
        raise InputError(f"Too few images: {lack}")


def _warn_of_unknown_groups(model: Checkpoint) -> None:
    if model.stored_table is None:
        log.warning("This checkpoint does not list its training images, so --groups can't be checked against them.")
    elif model.training and not model.training.groups:
        log.warning("This model was finetuned without --groups, so the groups that it trained on are not known.")


def _warn_of_doubts(model: Checkpoint, source: str) -> None:
    if model.is_only_attached:
        log.warning("This model's heads are not trained, so it will miss many unknowns. Use `rlle finetune` instead.")
    if is_training_source(model, source):
        log.warning(
            "The model was trained on %s. If these are its training images, expect more false alarms than stated.",
            source,
        )
