"""`rlle evaluate`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

from rlle.core.kinds import Kind
from rlle.data.corruptions import SEVERITIES
from rlle.data.corruptions.sets import CorruptedSets, made_from, read_published
from rlle.data.items import Item
from rlle.data.labels import apart_from_examples, class_counts, class_indices
from rlle.data.listing import listed
from rlle.data.names import canonical
from rlle.data.opening import named_sources, open_source
from rlle.data.outputs import check_outputs
from rlle.data.sources.base import Source
from rlle.errors import InputError, listing
from rlle.inference.baselines import baseline_names, fit_baselines
from rlle.inference.limits import is_training_source, require_verdicts
from rlle.inference.scorer import Scorer
from rlle.reports import evaluation
from rlle.reports.change import EarlierModel
from rlle.reports.classes import class_warnings, hardly_learnt
from rlle.reports.documents import describe_targets, describe_threshold, describe_unreadable, header, write_json
from rlle.reports.gates import Gate, parse_gates
from rlle.reports.grouped import GroupedImages
from rlle.reports.operating_points import Choices
from rlle.reports.rows import AMBIGUOUS_SET, TEST_SET, RowSet, write_rows
from rlle.reports.schema import Corruptions, EvaluateReport, Shift
from rlle.runtime.events import log, progress
from rlle.runtime.files import check_writable
from rlle.runtime.ranks import ranks
from rlle.settings import CORRUPTION_IMAGES, EvaluateSettings, model_path
from rlle.settings.fields import PathLike
from rlle.settings.keywords import EvaluateOptions

_EXAMPLES = "unknown"  # The OOD set of the images that --data labels so.


def evaluate(
    data: PathLike,
    *,
    ood: Mapping[str, PathLike] | Sequence[PathLike] | PathLike = (),
    **options: Unpack[EvaluateOptions],
) -> EvaluateReport:
    """Measure a model on labelled `data` and on sets of OOD images, and return the report.

    A requirement that is not met raises nothing: look at the report's `gates`.

    Args:
        data: Images of the model's classes that it never trained on.
        ood: Images that should be unknown. It maps names to sources, or lists them as `[NAME=]SRC`.
        **options: The flags of `rlle evaluate`, with underscores for hyphens.
    """
    settings = EvaluateSettings.checked(options)
    named, gates = named_sources(ood), parse_gates(settings.require)
    baselines = baseline_names(settings.baselines, has_training_images=bool(settings.train))
    source = open_source(data, "test")
    ood_sources = {name: open_source(text, "test") for name, text in named.items()}
    _check_usage(settings, gates, data, named)
    ambiguous = open_source(settings.ambiguous, "test") if settings.ambiguous else None
    train = open_source(settings.train, "train") if settings.train else None
    scorer = Scorer.from_settings(settings)
    checkpoint = scorer.checkpoint
    if gates:
        require_verdicts(len(checkpoint.calibration or ()), settings.false_alarm, settings.coverage)
    scorer.warn_of_limits()
    rule = checkpoint.training.groups if checkpoint.training else ""
    earlier = EarlierModel(settings, rule) if settings.against else None

    items, examples = apart_from_examples(_of_known_classes(source, scorer, with_examples=True))
    if not items:
        raise InputError(f"Every image of {source.name} is labelled unknown. Give those as --ood.")
    if not class_counts(items) and checkpoint.kind.tells_classes_apart:
        log.warning("%s has no labels, so accuracy and the like are null.", source.name)
    train_items = _of_known_classes(train, scorer) if train else []
    ood_items = {name: listed(each, labelled=False) for name, each in ood_sources.items()}
    ood_names = {name: each.name for name, each in ood_sources.items()}
    if examples:  # They join a set that the user gave that name.
        ood_items[_EXAMPLES] = [*ood_items.get(_EXAMPLES, ()), *examples]
        ood_names.setdefault(_EXAMPLES, source.name)
    ambiguous_items = listed(ambiguous, labelled=False) if ambiguous else []
    corrupted = _corrupted_sets(settings, items, source.name, scorer)
    head = header(checkpoint, scorer.path, scorer.compute, **describe_targets(settings))
    keys = evaluation.evaluation_outline(
        scorer.classes,
        list(ood_names),
        baselines,
        bool(ambiguous),
        corrupted.corruptions if corrupted else (),
        bool(earlier),
    )
    choices = Choices.of(checkpoint, settings)
    keys["operating_points"] = choices.outline(list(ood_names))
    for gate in gates:  # A mistyped key should not cost a pass over the images.
        gate.require_keys({**keys, **head})

    features = scorer.features(items, source.name, "In-distribution images")
    training = scorer.features(train_items, train.name, "Training images") if train else None
    fitted = fit_baselines(baselines, checkpoint, training)

    def scored(images: Sequence[Item], name: str, title: str) -> GroupedImages:
        return GroupedImages.of(scorer.score_set(scorer.features(images, name, title), name, fitted), rule)

    tested = scorer.score_set(features, source.name, fitted)
    known = GroupedImages.of(evaluation.measurable(tested), rule)
    unknown = {name: scored(ood_items[name], text, name) for name, text in ood_names.items()}
    unclear = scored(ambiguous_items, ambiguous.name, "Ambiguous images") if ambiguous else None
    shift = _under_corruption(corrupted, scorer) if corrupted else None
    in_distribution = evaluation.in_distribution_section(known, scorer.classes)
    report: EvaluateReport = {
        **head,  # type: ignore[typeddict-item]  # mypy takes the optional keys for missing.
        "novelty_threshold": describe_threshold(checkpoint.calibration, settings.false_alarm),
        "in_distribution": in_distribution,
        "ood": {name: evaluation.ood_section(known, images, scorer.classes) for name, images in unknown.items()},
        "operating_points": choices.measure(known, unknown),
        "unreadable": describe_unreadable(scorer.extractor.reader),
        "warnings": [
            *evaluation.leaks([known, *unknown.values()]),
            *evaluation.missed_targets(in_distribution, settings),
        ],
        "gates": [],
    }
    if is_training_source(checkpoint, source.name):
        report["warnings"].append(
            f"The model was trained on {source.name}. If on these images, the figures flatter it."
        )
    if known.labels is not None:
        report["warnings"] += hardly_learnt(known.labels, known.prediction.labels, scorer.classes)
    if known.labels is not None and known.unknown is not None:
        report["warnings"] += class_warnings(
            known.labels, known.unknown, known.covered, scorer.classes, settings, groups=known.groups
        )
    if unclear:
        report["ambiguous"] = evaluation.ambiguous_section(unclear, known, unknown)
    if shift:
        report["corruptions"] = shift
    if earlier:
        comparison = earlier.compare(known, unknown, scorer.classes)
        report["against"] = comparison.against
        report["change"] = comparison.change
        report["warnings"] += comparison.warnings
        report["unreadable"] += comparison.unreadable
    report["gates"] = [gate.check(report) for gate in gates]

    for warning in report["warnings"]:
        log.warning("%s", warning)
    write_json(report, settings.output)
    if settings.rows and ranks().is_main:
        sets = [RowSet(TEST_SET, items, tested)]
        sets += [RowSet(name, ood_items[name], images) for name, images in unknown.items()]
        if unclear:
            sets.append(RowSet(AMBIGUOUS_SET, ambiguous_items, unclear))
        write_rows(Path(settings.rows), sets, scorer.classes, report["unreadable"])
    if (settings.html or settings.plots) and ranks().is_main:
        # matplotlib is slow to import.
        from rlle.reports.figures import write_plots
        from rlle.reports.page.evaluation import write_page
        from rlle.reports.page.plots import plots_of

        plots = plots_of(report, known, unknown, unclear)
        if settings.html:
            write_page(Path(settings.html), report, plots, known, unknown, checkpoint.classifier.preprocessing)
        if settings.plots:
            write_plots(plots, Path(settings.plots))
    return report


def _check_usage(settings: EvaluateSettings, gates: list[Gate], data: PathLike, ood: Mapping[str, PathLike]) -> None:
    if settings.train and not settings.baselines:
        raise InputError("--train goes with --baselines. Add --baselines all.")
    if settings.corruption_images and not (settings.corruptions or settings.corrupted):
        raise InputError("--corruption-images goes with --corruptions or --corrupted. Add one.")
    if not settings.against and any(gate.key.startswith(("change.", "against.")) for gate in gates):
        raise InputError("A gate on a change needs a model to compare with. Add --against FILE.")
    for name in [TEST_SET, AMBIGUOUS_SET] if settings.ambiguous else [TEST_SET]:
        if settings.rows and name in ood:
            raise InputError(f"--rows calls other images {name}. Give that OOD set another name, as in --ood NAME=SRC.")
    models = [model_path(settings.model), settings.against]
    images = [data, *ood.values(), settings.train, settings.ambiguous, settings.corrupted]
    check_outputs([settings.output, settings.html, settings.rows], inputs=[*models, *images, settings.plots])
    if settings.plots:
        check_writable(Path(settings.plots, "novelty.png"))


def _of_known_classes(source: Source, scorer: Scorer, *, with_examples: bool = False) -> list[Item]:
    items = listed(source, scorer.classes, with_examples=with_examples)
    if not items:
        raise InputError(f"No images in {source.name}.")
    known = apart_from_examples(items)[0]
    others = sorted(class_counts(known).keys() - map(canonical, scorer.classes))
    if others and scorer.checkpoint.kind is Kind.ONE_CLASS:
        raise InputError(
            f"The model knows only {scorer.classes[0]}, and {source.name} holds {listing(others)}. Give --data images "
            f"of {scorer.classes[0]} alone, and the others as --ood."
        )
    class_indices(known, scorer.classes, source.name)
    return items


def _corrupted_sets(settings: EvaluateSettings, items: list[Item], source: str, scorer: Scorer) -> CorruptedSets | None:
    classifier, limit = scorer.checkpoint.classifier, settings.corruption_images
    if settings.corrupted:
        return read_published(settings.corrupted, classifier.classes, items, limit=limit)
    if settings.corruptions:
        return made_from(items, source, limit=limit or CORRUPTION_IMAGES, side=classifier.preprocessing.finest_side)
    return None


def _under_corruption(sets: CorruptedSets, scorer: Scorer) -> Corruptions:
    """Only one corruption's features at one severity are in memory at a time."""

    def measure(items: Sequence[Item]) -> Shift:
        return evaluation.shift_cell(scorer.score_set(scorer.features(items, sets.source, None), sets.source))

    cells: dict[str, dict[str, Shift]] = {name: {} for name in sets.corruptions}
    count = len(sets.items(sets.corruptions[0], SEVERITIES[0]))
    with progress("Corrupted images", len(cells) * len(SEVERITIES) * count) as advance:
        for name, row in cells.items():
            for severity in SEVERITIES:
                row[str(severity)] = measure(sets.items(name, severity))
                advance(count)
    return evaluation.corruptions_section(sets.source, count, measure(sets.clean), cells)
