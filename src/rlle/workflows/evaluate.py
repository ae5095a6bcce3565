"""`rlle evaluate`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

from rlle.config import CORRUPTION_IMAGES, EvaluateOptions, EvaluateSettings, PathLike, model_path
from rlle.data.corruptions.sets import CorruptedSets, made_from, read_published
from rlle.data.items import Item
from rlle.data.labels import class_indices, labelled_only, without_labels
from rlle.data.opening import open_source
from rlle.data.sources.naming import named_sources
from rlle.errors import InputError
from rlle.models.checkpoint import Checkpoint
from rlle.reports.documents import Document, describe_run, describe_threshold, describe_unreadable, write_json
from rlle.reports.evaluation import (
    Judged,
    ambiguous_section,
    broken_promises,
    in_distribution_section,
    ood_section,
    outline,
)
from rlle.reports.gates import parse_gates
from rlle.runtime.device import choose_compute
from rlle.runtime.events import log
from rlle.runtime.files import check_outputs
from rlle.runtime.ranks import ranks
from rlle.workflows.baselines import baseline_names, fit_baselines
from rlle.workflows.checks import load_for_scoring, require_label_sets
from rlle.workflows.judging import Judge


def evaluate(
    data: PathLike,
    *,
    ood: Mapping[str, PathLike] | Sequence[PathLike] | PathLike = (),
    **options: Unpack[EvaluateOptions],
) -> Document:
    """Measure a model on labelled `data` and on sets of OOD images, and return the report.

    `ood` maps names to sources, or lists them as `[NAME=]SRC`. The options are those of `rlle evaluate`, with
    underscores for hyphens. A requirement that is not met raises nothing: look at the report's `gates`.
    """
    settings = EvaluateSettings.checked(options)
    path, named, gates = model_path(settings.model), named_sources(ood), parse_gates(settings.require)
    baselines = baseline_names(settings.baselines, has_training_images=bool(settings.train))
    _check_usage(settings, inputs=[path, data, *named.values()])
    source = open_source(data, "test")
    ood_sources = {name: open_source(text, "test") for name, text in named.items()}
    ambiguous = open_source(settings.ambiguous, "test") if settings.ambiguous else None
    train = open_source(settings.train, "train") if settings.train else None
    compute = choose_compute(settings)
    checkpoint = load_for_scoring(path, settings, compute, gated=bool(gates))
    if gates:
        require_label_sets(checkpoint, settings.coverage)

    items = _of_known_classes(list(source), source.name, checkpoint)
    if items[0].label is None:
        log.warning("%s has no labels, so accuracy and the like are null.", source.name)
    train_items = _of_known_classes(list(train), train.name, checkpoint) if train else []
    ood_items = {name: without_labels(each) for name, each in ood_sources.items()}
    corrupted = _corrupted_sets(settings, items, source.name, checkpoint)
    targets = {"false_alarm": settings.false_alarm, "coverage": settings.coverage}
    report: Document = describe_run(checkpoint.metadata, path, compute) | {
        "targets": targets,
        "novelty_threshold": describe_threshold(checkpoint.calibration, settings.false_alarm),
    }
    for gate in gates:  # A slip in a key should not cost a pass over the images.
        gate.value_in(
            report | outline(list(named), baselines, bool(ambiguous), corrupted.corruptions if corrupted else None)
        )

    judge = Judge(checkpoint, settings, compute)
    features = judge.features(items, source.name, "In-distribution images")
    training = judge.features(train_items, train.name, "Training images") if train else None
    scorers = fit_baselines(baselines, checkpoint, training)

    def judged(images: Sequence[Item], name: str, title: str) -> Judged:
        return judge.judge(judge.features(images, name, title), name, scorers)

    known = judge.judge(features, source.name, scorers)
    strange = {name: judged(ood_items[name], each.name, name) for name, each in ood_sources.items()}
    unclear = judged(without_labels(ambiguous), ambiguous.name, "Ambiguous images") if ambiguous else None
    report["in_distribution"] = in_distribution_section(known)
    report["ood"] = {name: ood_section(known, images) for name, images in strange.items()}
    if unclear:
        report["ambiguous"] = ambiguous_section(unclear, known, strange)
    if corrupted:
        report["corruptions"] = judge.measure_shift(corrupted)
    report["unreadable"] = describe_unreadable(judge.extractor.unreadable)
    report["warnings"] = broken_promises(report["in_distribution"], targets)
    report["gates"] = [gate.check(report) for gate in gates]

    for warning in report["warnings"]:
        log.warning("%s", warning)
    if settings.output:
        write_json(report, Path(settings.output))
    if (settings.html or settings.plots) and ranks().leads:
        from rlle.reports import figures, page  # matplotlib is slow to import.

        plots = page.plots_of(report, known, strange, unclear)
        if settings.html:
            html = page.render_page(report, plots, known, strange, checkpoint.classifier.preprocessing)
            page.write_page(html, Path(settings.html))
        if settings.plots:
            figures.write_plots(plots, Path(settings.plots))
    return report


def _check_usage(settings: EvaluateSettings, inputs: list[PathLike]) -> None:
    if settings.train and not settings.baselines:
        raise InputError("--train goes with --baselines. Add --baselines all.")
    if settings.corruption_images and not (settings.corruptions or settings.corrupted):
        raise InputError("--corruption-images goes with --corruptions or --corrupted. Add one.")
    check_outputs(
        [settings.output, settings.html, settings.plots and Path(settings.plots, "novelty.png")],
        inputs=[*inputs, settings.train, settings.ambiguous, settings.corrupted, settings.plots],
    )


def _of_known_classes(items: list[Item], source: str, checkpoint: Checkpoint) -> list[Item]:
    items = labelled_only(items, source)
    if not items:
        raise InputError(f"No images in {source}.")
    class_indices(items, checkpoint.classifier.classes, source)
    return items


def _corrupted_sets(
    settings: EvaluateSettings, items: list[Item], source: str, checkpoint: Checkpoint
) -> CorruptedSets | None:
    classifier, limit = checkpoint.classifier, settings.corruption_images
    if settings.corrupted:
        return read_published(settings.corrupted, classifier.classes, items, limit=limit)
    if settings.corruptions:
        return made_from(items, source, limit=limit or CORRUPTION_IMAGES, side=classifier.preprocessing.finest_side)
    return None
