"""`evaluate --against`: how a model differs from an earlier one, on the same images.

The two share nothing but the images and the flags. Each has its own backbone, preprocessing and classes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlle.core.intervals import Groups, Share, share_change_interval, share_interval
from rlle.core.kinds import Kind
from rlle.data.items import Item
from rlle.data.labels import without_labels
from rlle.data.names import canonical
from rlle.errors import InputError, listing
from rlle.inference.limits import is_training_source, thresholds_of
from rlle.inference.scorer import ScoredImages, Scorer
from rlle.reports import schema
from rlle.reports.documents import describe_unreadable, header
from rlle.reports.grouped import groups_by_rule
from rlle.settings import EvaluateSettings


@dataclass(frozen=True)
class Comparison:
    against: schema.Against
    change: schema.Changes
    warnings: list[str]
    unreadable: list[schema.Unreadable]
    """The images that only the earlier model could not read."""


@dataclass(frozen=True)
class _Outcomes:
    """What one model made of some images. Each mask is [images], or None if the model or the data can't give it."""

    correct: Tensor | None
    ok: Tensor | None
    unknown: Tensor | None

    def shares(self, among: Tensor) -> dict[str, Share | None]:
        errors = None if self.correct is None or self.ok is None else Share.of(~self.correct, self.ok & among)
        return {
            "accuracy": Share.of(self.correct, among),
            "ok_share": Share.of(self.ok, among),
            "ok_error": errors,
            "false_alarm_rate": Share.of(self.unknown, among),
        }


@dataclass(frozen=True)
class _Pair:
    """Both models' outcomes on the images of one set that both could read."""

    source: str
    items: list[Item]
    groups: Groups
    before: _Outcomes
    after: _Outcomes
    label_changed: Tensor  # bool [images]
    trained_on: int | None
    """How many of them the earlier model trained on."""


class EarlierModel:
    """The model of `--against`. It is loaded at once, so that a slip costs no pass over the images.

    Args:
        settings: Those of `evaluate`. Every flag applies to this model too.
        rule: The new model's `--groups`. If it has none, the earlier model's counts.
    """

    def __init__(self, settings: EvaluateSettings, rule: str) -> None:
        try:
            self._scorer = Scorer.from_settings(settings.model_copy(update={"model": settings.against}))
            thresholds_of(self._scorer.checkpoint, settings)
        except InputError as error:
            raise InputError(f"Can't compare with --against {settings.against}: {error}") from error
        training = self._scorer.checkpoint.training
        self._rule = rule or (training.groups if training else "")

    def compare(self, known: ScoredImages, ood: Mapping[str, ScoredImages], classes: Sequence[str]) -> Comparison:
        """Score the same images, and measure the differences.

        Args:
            known: The test images, as the new model scored them.
            ood: Each OOD set by its name, likewise.
            classes: The new model's classes.
        """
        scorer = self._scorer
        test = self._pair(known, classes, "In-distribution images")
        strange = {name: self._pair(images, classes, name) for name, images in ood.items()}
        old_classes = set(self._class_names(classes))
        is_shared = torch.tensor([item.label is None or canonical(item.label) in old_classes for item in test.items])
        everything = torch.ones_like(is_shared)
        against: schema.Against = {
            "model": header(scorer.checkpoint, scorer.path, scorer.compute)["model"],
            "n": len(test.items),
            "new_classes": [name for name in classes if canonical(name) not in old_classes],
            **_figures(test.before, everything),
            "ood": {
                name: {"caught": _value(Share.of(pair.before.unknown)), "ok_share": _value(Share.of(pair.before.ok))}
                for name, pair in strange.items()
            },
            "shared_classes": _figures(test.before, is_shared),
        }
        change: schema.Changes = {
            **_changes(test, everything),
            "labels_changed": _labels_changed([test, *strange.values()], self._rule),
            "ood": {
                name: {
                    "caught": _change(Share.of(pair.before.unknown), Share.of(pair.after.unknown), pair.groups),
                    "ok_share": _change(Share.of(pair.before.ok), Share.of(pair.after.ok), pair.groups),
                }
                for name, pair in strange.items()
            },
            "shared_classes": _changes(test, is_shared),
        }
        warnings = [
            *self._limits(),
            *self._lacking_classes(test, is_shared),
            *self._leaks([test, *strange.values()]),
        ]
        return Comparison(against, change, warnings, describe_unreadable(scorer.extractor.reader))

    def _pair(self, images: ScoredImages, classes: Sequence[str], title: str) -> _Pair:
        scorer = self._scorer
        unlabelled = without_labels(images.items)  # The earlier model may lack some of their classes.
        features = scorer.features(unlabelled, images.source, f"{title}, earlier model")
        earlier = scorer.score_set(features, images.source)
        row_of = {item: row for row, item in enumerate(unlabelled)}
        rows = [row_of[item] for item in earlier.items]
        items = [images.items[row] for row in rows]
        old_classes = self._class_names(classes)
        before = _outcomes(earlier, old_classes, list(range(len(rows))), items)
        after = _outcomes(images, classes, rows, items)
        labels = zip(earlier.prediction.labels.tolist(), images.prediction.labels[rows].tolist(), strict=True)
        changed = torch.tensor([old_classes[old] != canonical(classes[new]) for old, new in labels])
        return _Pair(
            images.source, items, groups_by_rule(items, self._rule), before, after, changed, earlier.trained_on
        )

    def _class_names(self, classes: Sequence[str]) -> list[str]:
        """Return the earlier model's. Outputs that `attach` only numbered have the names that they got later."""
        own = list(map(canonical, self._scorer.classes))
        is_unnamed = own == [str(index) for index in range(len(classes))] and set(own) != set(classes)
        was_attached = self._scorer.checkpoint.kind is Kind.KEPT
        return list(map(canonical, classes)) if is_unnamed and was_attached else own

    def _limits(self) -> list[str]:
        path = self._scorer.path
        is_calibrated = self._scorer.checkpoint.calibration is not None
        return [] if is_calibrated else [f"{path} is not calibrated, so there are no verdicts to compare with."]

    def _lacking_classes(self, test: _Pair, is_shared: Tensor) -> list[str]:
        labels = [item.label for item, shared in zip(test.items, is_shared, strict=True) if item.label and not shared]
        if not labels:
            return []
        return [
            f"{self._scorer.path} doesn't know {listing(sorted(set(labels)))}, so on those {len(labels):,} images its "
            "labels count as wrong, and unknown counts as a false alarm. change.shared_classes leaves them out."
        ]

    def _leaks(self, pairs: Sequence[_Pair]) -> list[str]:
        path = self._scorer.path
        warnings = []
        for pair in pairs:
            if pair.trained_on:
                warnings.append(
                    f"{path} trained on {pair.trained_on:,} of the {len(pair.items):,} images of {pair.source}, so "
                    "the comparison flatters it."
                )
            elif is_training_source(self._scorer.checkpoint, pair.source):
                warnings.append(f"{path} was trained on {pair.source}. If on these images, the comparison flatters it.")
        return warnings


def _outcomes(images: ScoredImages, classes: Sequence[str], rows: list[int], items: Sequence[Item]) -> _Outcomes:
    """Return the outcomes of these `rows`. Their labels are matched by name with those of `items`."""
    ok = images.ok
    unknown = images.unknown
    outcomes = _Outcomes(None, None if ok is None else ok[rows], None if unknown is None else unknown[rows])
    given = [canonical(item.label) for item in items if item.label is not None]
    if not given or not images.prediction.tells_classes_apart:
        return outcomes
    predicted = [canonical(classes[index]) for index in images.prediction.labels[rows].tolist()]
    correct = [label == truth for label, truth in zip(predicted, given, strict=True)]
    return replace(outcomes, correct=torch.tensor(correct))


def _figures(outcomes: _Outcomes, among: Tensor) -> schema.ComparedFigures:
    shares = outcomes.shares(among)
    return {
        "accuracy": _value(shares["accuracy"]),
        "ok_share": _value(shares["ok_share"]),
        "ok_error": _value(shares["ok_error"]),
        "false_alarm_rate": _value(shares["false_alarm_rate"]),
    }


def _changes(pair: _Pair, among: Tensor) -> schema.FigureChanges:
    before = pair.before.shares(among)
    after = pair.after.shares(among)
    return {
        "accuracy": _change(before["accuracy"], after["accuracy"], pair.groups),
        "ok_share": _change(before["ok_share"], after["ok_share"], pair.groups),
        "ok_error": _change(before["ok_error"], after["ok_error"], pair.groups),
        "false_alarm_rate": _change(before["false_alarm_rate"], after["false_alarm_rate"], pair.groups),
    }


def _labels_changed(pairs: Sequence[_Pair], rule: str) -> schema.Change:
    changed = torch.cat([pair.label_changed for pair in pairs])
    interval = share_interval(changed, groups_by_rule([item for pair in pairs for item in pair.items], rule))
    return {"value": changed.double().mean().item(), "low": interval["low"], "high": interval["high"]}


def _change(before: Share | None, after: Share | None, groups: Groups) -> schema.Change | None:
    if before is None or after is None:
        return None
    interval = share_change_interval(before, after, groups)
    return {"value": after.value - before.value, "low": interval["low"], "high": interval["high"]}


def _value(share: Share | None) -> float | None:
    return None if share is None else share.value
