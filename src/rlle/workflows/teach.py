"""`rlle teach`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from rlle.checkpoints import whereabouts
from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.metadata import read_metadata
from rlle.checkpoints.storage import checkpoint_bytes
from rlle.checkpoints.table import Row
from rlle.data.items import Item
from rlle.data.labels import class_name_of, with_label
from rlle.data.listing import listed
from rlle.data.names import canonical
from rlle.data.opening import open_sources
from rlle.data.outputs import check_checkpoint_output, check_outputs
from rlle.data.sources.base import Source
from rlle.errors import InputError
from rlle.finetuning.finding import Places
from rlle.finetuning.forgetting import trained_the_backbone
from rlle.finetuning.replacing import answers_in, check_replacement
from rlle.finetuning.sources import listed_examples
from rlle.finetuning.spelling import spelt_as_in
from rlle.finetuning.teaching import Request, teach_model
from rlle.inference.limits import warn_of_new_model, warn_of_precision
from rlle.inference.scorer import Scorer
from rlle.reports.documents import describe_targets, describe_unreadable, header, write_json
from rlle.reports.evaluation import calibration_section
from rlle.reports.lessons import comparison_section, taught_section, unchanged_calibration_section
from rlle.reports.schema import Taught, TeachReport
from rlle.runtime.events import log
from rlle.runtime.files import cache_folder, write_output
from rlle.runtime.locks import sole_writer
from rlle.settings import Targets, TeachSettings, model_path
from rlle.settings.fields import PathLike
from rlle.settings.keywords import TeachOptions


def teach(*sources: PathLike, **options: Unpack[TeachOptions]) -> TeachReport:
    """Add labelled images, corrections, classes and examples of unknowns to a model, or forget images; save it.

    The backbone does not change. The model's earlier images are needed only if its file lacks their features.

    Args:
        sources: Labelled images, such as the `labels.csv` of `review`. The label `unknown` marks an example of one.
        options: The flags of `rlle teach`, with underscores for hyphens. The usual ones are `model`, the checkpoint
            to teach; `unknown`, examples of unknowns without labels; and `output`, where to save the result.
    """
    started = time.monotonic()
    settings = TeachSettings.checked(options)
    path = model_path(settings.model)
    output = model_path(settings.output or path)
    labelled = [*sources, *settings.data]
    if not (labelled or settings.unknown or settings.forget):
        raise InputError("There is nothing to teach. Name labelled images, such as labels.csv, or give --unknown.")
    source = open_sources(labelled, "train") if labelled else None
    unknown = open_sources(settings.unknown) if settings.unknown else None
    inputs = [*labelled, *settings.unknown, *settings.forget, *settings.train, settings.val]
    check_checkpoint_output(output, model=path, inputs=inputs)
    check_outputs([settings.report], inputs=[*inputs, path, output])
    metadata = read_metadata(path)
    items = _labelled_items(source, metadata.classes) if source else []
    examples = listed_examples(unknown) if unknown else []
    # The cache holds features by the size of their batches.
    if not settings.batch_size and metadata.training:
        settings = settings.model_copy(update={"batch_size": metadata.training.settings.get("batch_size")})

    with sole_writer(output):
        scorer = Scorer.from_settings(settings)
        old = scorer.checkpoint
        warn_of_precision(old, scorer.compute.precision)
        exact = source is not None and any(part.exact for part in source.parts)
        request = Request([*spelt_as_in(items, old, exact=exact), *examples], exact, settings.forget, settings.groups)
        taught = teach_model(scorer, request, Places(path, settings.train, settings.val))
        new = taught.model
        section = taught_section(old, taught.lesson)
        comparison = comparison_section(old, taught)
        is_in_place = output.resolve() == path.resolve()
        if not is_in_place:
            check_replacement(output, lambda: answers_in(new.table), is_named=True)
        if new is not old or not is_in_place:
            _save(new, output)
    _say_what_it_held(section, new is old)
    if taught.lesson.forgotten:
        _finish_forgetting(taught.lesson.forgotten, new, path, output)

    targets = Targets()
    warn_of_new_model(new, targets)
    if taught.fitted:
        calibration = calibration_section(taught.fitted.calibrated, targets)
    else:
        calibration = unchanged_calibration_section(old, targets)
    report: TeachReport = {
        **header(new, output, scorer.compute, **describe_targets(targets)),
        "taught": section,
        "comparison": comparison,
        "calibration": calibration,
        "strays": [],
        "unreadable": describe_unreadable(scorer.extractor.reader),
        "seconds": round(time.monotonic() - started, 1),
    }
    write_json(report, settings.report)
    return report


def _save(model: Checkpoint, output: Path) -> None:
    """Saving the same model again would only overwrite its backup."""
    if model.file and model.table:  # An older format's table has its images' paths.
        model = model.with_table(model.table).standing_for(model.file)
    content = checkpoint_bytes(model)
    replaces = output.is_file()
    if replaces and output.read_bytes() == content:
        return
    write_output(output, content, backup=True)
    if replaces:
        log.info("The earlier model is now %s.bak.", output)


def _say_what_it_held(taught: Taught, is_unchanged: bool) -> None:
    if is_unchanged:
        log.warning("The model already had all of these images, with these labels.")
    elif taught["images"] + taught["unknown"] and not taught["mistakes"]:
        log.warning(
            "The model already had every image of this lesson right, so it gains little. Its mistakes lie near the "
            "threshold: give `rlle review` images that came out ok, too."
        )


def _finish_forgetting(rows: Sequence[Row], new: Checkpoint, path: Path, output: Path) -> None:
    whereabouts.forget(row.digest for row in rows)
    earlier = f"{path}.bak" if output.resolve() == path.resolve() else path
    log.warning(
        "%s still holds the forgotten images, and the cache in %s their features. Delete both to be rid of them.",
        earlier,
        cache_folder() / "features",
    )
    learnt = trained_the_backbone(rows)
    if learnt:
        has_branch = bool(new.classifier.origin.architecture.branch)
        log.warning(
            "The %s trained on %d of them, and its weights still carry that. To be rid of it, run `rlle finetune "
            "--model %s%s -o %s`.",
            "branch" if has_branch else "backbone",
            learnt,
            output,
            "" if has_branch else " --backbone NAME",
            output,
        )


def _labelled_items(source: Source, classes: Sequence[str]) -> list[Item]:
    """Tables keep their order here, since the later of two labels for one image wins."""
    items: list[Item] = []
    for part in source.parts:
        found = list(part)
        is_unlabelled = bool(found) and not any(item.label for item in found)
        if is_unlabelled and list(map(canonical, classes)) == [class_name_of(part.name)]:
            found = with_label(found, classes[0])  # A folder that is named after the model's one class.
        elif is_unlabelled:
            raise InputError(
                f"{part.name} has no labels. Put each class in a subfolder of it, or name a table. "
                f"For examples of unknowns, write --unknown {part.name}."
            )
        items += found
    items = listed(replace(source, items=iter(items)), classes, with_examples=True)
    if not any(item.label for item in items):  # They would pass for examples of unknowns.
        raise InputError(f"{source.name} has no labelled image to teach. Name labelled images.")
    return items
