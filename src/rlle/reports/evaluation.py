"""The measured sections of the reports."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, cast, get_args

from torch import Tensor

from rlle.core import metrics
from rlle.core.calibration import images_for_coverage, temper
from rlle.core.intervals import auroc_interval, bootstrap, groups_among, mean_interval, share_interval
from rlle.core.verdicts import Decisions, Verdict, find_thresholds, label_sets_of
from rlle.data.corruptions import SEVERITIES
from rlle.finetuning.calibration import Calibrated
from rlle.inference.scorer import OWN_SCORES, ScoredImages
from rlle.reports import schema
from rlle.reports.classes import class_warnings, confusion_section, hardly_learnt, per_class_section
from rlle.reports.documents import describe_threshold
from rlle.reports.grouped import GroupedImages
from rlle.reports.passed import passed_by_class, passed_by_set
from rlle.runtime.events import log
from rlle.settings import Framing, Targets

_FEW_OK = 0.2
# Classes always differ a little. While calibrating, only one that fails this many times too often is named.
_CALIBRATION_SLACK = 3
# The scores that measure doubt between classes.
_UNCERTAINTIES = ("epistemic", "total")


def measurable(known: ScoredImages) -> ScoredImages:
    """A model of one class is always right, so drop from the `known` images the labels and sets that would say so."""
    if known.prediction.tells_classes_apart:
        return known
    return replace(known, labels=None, decisions=replace(known.decisions, label_sets=None))


def classification_section(raw: Tensor, tempered: Tensor, labels: Tensor | None) -> schema.Classification:
    """Measure log-probabilities [images, classes] after the temperature, and two figures before it too."""
    before, after = ({} if labels is None else metrics.classification_metrics(each, labels) for each in (raw, tempered))
    return {
        "n": len(raw),
        "accuracy": after.get("accuracy"),
        "nll": after.get("nll"),
        "ece": after.get("ece"),
        "brier": after.get("brier"),
        "aurc": after.get("aurc"),
        "nll_raw": before.get("nll"),
        "ece_raw": before.get("ece"),
    }


def calibration_section(result: Calibrated, targets: Targets, trained_on: int | None = 0) -> schema.CalibrationSection:
    """Also warn of the classes that the calibration serves badly."""
    calibration = result.calibration
    model = result.checkpoint
    classes = model.classifier.classes
    limits = find_thresholds(calibration, len(classes), targets).nonconformity
    labels = result.labels if model.kind.tells_classes_apart else None
    outcomes = calibration.outcomes
    ok_error = None
    if labels is not None and outcomes and calibration.labelled and limits is not None:
        ok = calibration.are_ok(targets.false_alarm, limits)
        ok_error = _share(~outcomes.are_right[ok])
        covered = outcomes.are_right | (calibration.labelled.nonconformity <= limits[labels])
        alarms = calibration.labelled_p_values <= targets.false_alarm
        warnings = hardly_learnt(labels, outcomes.classes[:, 0], classes)
        for warning in warnings + class_warnings(labels, alarms, covered, classes, targets, _CALIBRATION_SLACK):
            log.warning("%s", warning)
        _warn_if_few_are_ok(ok, model.classifier.preprocessing.framing, targets)
    else:
        ok = calibration.p_values(calibration.scores["novelty"]) > targets.false_alarm
        if result.labels is None:
            log_probs = temper(result.raw, calibration.temperature)
            ok &= log_probs.amax(1) >= calibration.least_log_confidence
            ok &= True if limits is None else label_sets_of(log_probs, limits).sum(1) == 1
    return {
        **classification_section(result.raw, result.tempered, labels),
        "temperature": calibration.temperature,
        "novelty_threshold": describe_threshold(calibration, targets.false_alarm),
        "ok_share": ok.double().mean().item(),
        "ok_error": ok_error,
        "trained_on": trained_on,
    }


def _warn_if_few_are_ok(ok: Tensor, framing: Framing, targets: Targets) -> None:
    """With too few images for the coverage, every label set is full, and `warn_of_limits` says so."""
    if ok.double().mean() >= _FEW_OK or len(ok) < images_for_coverage(targets.coverage):
        return
    log.warning(
        "%s of the %d calibration images come out ok, since the model can't tell its classes apart well enough. "
        "Try %sa larger --image-size or --backbone, more images, or `rlle review --labels` for wrong labels. A lower "
        "--coverage in `rlle score` passes more images, with more errors.",
        f"Only {int(ok.sum())}" if ok.any() else "None",
        len(ok),
        "--framing squash if the edges matter, " if framing == "crop" else "",
    )


def in_distribution_section(known: GroupedImages, classes: Sequence[str]) -> schema.InDistribution:
    sets = known.decisions.label_sets
    return {
        "source": known.source,
        "groups": known.group_count,
        **_classification(known),
        "false_alarm_rate": _share(known.unknown),
        "coverage": _share(known.covered),
        "mean_set_size": None if sets is None else sets.sum(1).double().mean().item(),
        "verdicts": verdict_shares(known.decisions),
        "ok_share": _share(known.ok),
        "ok_error": _share(_wrong_among_ok(known)),
        "trained_on": known.trained_on,
        "intervals": _intervals(known),
        "per_class": per_class_section(known, classes),
        "confusion": confusion_section(known, classes),
        **passed_by_class(known, classes),
    }


def ood_section(known: GroupedImages, ood: GroupedImages, classes: Sequence[str]) -> schema.OodSet:
    """Measure one set of images that should be unknown.

    Args:
        known: The test images, which the scores should tell them from.
        ood: The set.
        classes: The model's classes.
    """
    unknown = ood.unknown
    ok = ood.ok
    return {
        **_image_set(ood),
        "caught": _share(unknown),
        "ok_share": _share(ok),
        "intervals": {
            "caught": None if unknown is None else share_interval(unknown, ood.groups),
            "ok_share": None if ok is None else share_interval(ok, ood.groups),
        },
        **passed_by_set(ood, classes),
        "scores": _detection(known, ood),
    }


def ambiguous_section(
    ambiguous: GroupedImages, known: GroupedImages, ood: Mapping[str, GroupedImages]
) -> schema.Ambiguous:
    """Ambiguous images are in-distribution: aleatoric uncertainty should rise on them, and the OOD scores not."""
    clear, unclear = (each.prediction.uncertainty.aleatoric for each in (known, ambiguous))
    auroc = metrics.detection_metrics(clear, unclear)["auroc"] if known.prediction.tells_classes_apart else None
    return {
        **_image_set(ambiguous),
        "aleatoric_auroc": auroc,
        "ood": {name: {"scores": _detection(ambiguous, images)} for name, images in ood.items()},
    }


def shift_cell(shifted: ScoredImages) -> schema.Shift:
    shifted = measurable(shifted)
    figures: dict[str, Any] = {**_classification(shifted), "unknown": _share(shifted.unknown)}
    return {key: figures[key] for key in get_args(schema.ShiftFigure)}


def corruptions_section(
    source: str, count: int, clean: schema.Shift, cells: dict[str, dict[str, schema.Shift]]
) -> schema.Corruptions:
    """Average `cells`, by corruption and then severity, over the corruptions. Severity 0 is the clean images."""

    def mean(group: list[schema.Shift]) -> schema.Shift:
        columns = {key: [value for cell in group if (value := cell[key]) is not None] for key in group[0]}
        return {key: fmean(values) if values else None for key, values in columns.items()}

    severities = next(iter(cells.values()))
    by_severity = {severity: mean([row[severity] for row in cells.values()]) for severity in severities}
    return {
        "source": source,
        "n": count,
        "mean": mean(list(by_severity.values())),
        "by_severity": {"0": clean, **by_severity},
        "by_corruption": cells,
    }


def evaluation_outline(
    classes: Sequence[str],
    ood: Sequence[str],
    baselines: Sequence[str],
    ambiguous: bool,
    corruptions: Sequence[str],
    against: bool = False,
) -> dict[str, Any]:
    """Return the keys that the report of `evaluate` will have, so that gates can be checked before any work."""
    names = {
        schema.ClassName: classes,
        schema.OodName: ood,
        schema.ScoreName: [*OWN_SCORES, *baselines],
        schema.Corruption: corruptions,
        schema.Severity: list(map(str, SEVERITIES)),
        schema.SeverityOrClean: list(map(str, [0, *SEVERITIES])),
    }
    asked = {"ambiguous": ambiguous, "corruptions": corruptions, "against": against, "change": against}
    return {key: each for key, each in schema.outline(schema.EvaluateReport, names).items() if asked.get(key, True)}


def verdict_shares(decisions: Decisions) -> schema.Verdicts | None:
    if decisions.verdicts is None:
        return None
    counts = Counter(decisions.verdicts)
    return {verdict: counts[verdict] / len(decisions.verdicts) for verdict in get_args(Verdict)}


def missed_targets(known: schema.InDistribution, targets: Targets) -> list[str]:
    """Describe each rate whose whole interval lies on the wrong side of its target."""
    intervals, broken = known["intervals"], []
    if (alarms := intervals["false_alarm_rate"]) and alarms["low"] > targets.false_alarm:
        broken.append(
            f"{known['false_alarm_rate']:.1%} of {known['source']} is unknown, clearly above the false-alarm rate of "
            f"{100 * targets.false_alarm:g}%. Set the threshold on more images like these with `rlle calibrate`."
        )
    if (coverage := intervals["coverage"]) and coverage["high"] < targets.coverage:
        broken.append(
            f"The label sets hold the true class for {known['coverage']:.1%} of {known['source']}, clearly below the "
            f"coverage of {100 * targets.coverage:g}%. Run `rlle calibrate` on labelled images like these."
        )
    if targets.max_error and (errors := intervals["ok_error"]) and errors["low"] > targets.max_error:
        broken.append(
            f"{known['ok_error']:.1%} of the ok images of {known['source']} are wrong, clearly above --max-error "
            f"{targets.max_error:g}. Run `rlle calibrate` on labelled images like these."
        )
    return broken


def leaks(sets: Iterable[ScoredImages]) -> list[str]:
    return [
        f"The model trained on {each.trained_on:,} of the {len(each.items):,} images of {each.source}, so its figures "
        "on them flatter it. Use images that it never saw."
        for each in sets
        if each.trained_on
    ]


def _wrong_among_ok(known: ScoredImages) -> Tensor | None:
    return None if known.ok is None or known.correct is None else ~known.correct[known.ok]


def _share(hits: Tensor | None) -> float | None:
    return None if hits is None or not len(hits) else hits.double().mean().item()


def _classification(images: ScoredImages) -> schema.Classification:
    return classification_section(images.prediction.log_probs, images.decisions.log_probs, images.labels)


def _image_set(images: GroupedImages) -> schema.ImageSet:
    return {
        "source": images.source,
        "n": len(images.items),
        "groups": images.group_count,
        "verdicts": verdict_shares(images.decisions),
        "trained_on": images.trained_on,
    }


def _detection(known: GroupedImages, ood: GroupedImages) -> dict[str, schema.Detection | None]:
    def section(ours: Tensor, theirs: Tensor) -> schema.Detection:
        intervals = {"auroc": auroc_interval(ours, theirs, known.groups, ood.groups)}
        return cast(schema.Detection, {**metrics.detection_metrics(ours, theirs), "intervals": intervals})

    meaningless = () if known.prediction.tells_classes_apart else _UNCERTAINTIES
    return {
        name: None if name in meaningless else section(scores, ood.scores[name])
        for name, scores in known.scores.items()
    }


def _intervals(known: GroupedImages) -> dict[schema.Estimate, schema.Interval | None]:
    correct, confidence, log_probs = known.correct, known.confidence, known.decisions.log_probs
    top = log_probs.amax(1)  # Confidences that round to 1 would tie.
    groups = known.groups
    shares = {"accuracy": correct, "false_alarm_rate": known.unknown, "coverage": known.covered, "ok_share": known.ok}
    intervals = {name: share_interval(hits, groups) for name, hits in shares.items() if hits is not None}
    wrong = _wrong_among_ok(known)
    if wrong is not None and known.ok is not None and len(wrong):
        intervals["ok_error"] = share_interval(wrong, groups_among(groups, known.ok))
    if correct is not None and known.labels is not None and known.group_count != 1:  # One group can't be resampled.
        images = (len(correct), groups)
        intervals |= {
            "nll": mean_interval(-log_probs.gather(1, known.labels[:, None])[:, 0], groups),
            "ece": bootstrap(lambda rows: metrics.expected_calibration_error(confidence[rows], correct[rows]), images),
            "brier": mean_interval(metrics.brier_scores(log_probs, known.labels), groups),
            "aurc": bootstrap(lambda rows: metrics.area_under_risk_coverage(top[rows], correct[rows]), images),
        }
    return {name: intervals.get(name) for name in get_args(schema.Estimate)}
