"""Which labels the `ok` images get. For a label such as `good`, the images of any other kind are the escapes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from rlle.core.intervals import Groups, count_intervals, groups_among
from rlle.reports import schema
from rlle.reports.classes import MOST_DENSE_CLASSES
from rlle.reports.grouped import GroupedImages


def passed_by_set(images: GroupedImages, classes: Sequence[str]) -> schema.Passed:
    """Return the share of a whole set that is `ok` with each label.

    Args:
        images: The set. Its own labels play no part.
        classes: The model's classes.
    """
    ok = images.ok
    if ok is None:
        return {"passed": None, "passed_high": None}
    return _passed(images.prediction.labels, ok, images.groups, classes)


def passed_by_class(known: GroupedImages, classes: Sequence[str]) -> schema.PassedByClass:
    """Return the share of each true class that is `ok` with each label. A class without images has None.

    Args:
        known: The test images. For a model of one class they need no labels.
        classes: The model's classes.
    """
    ok = known.ok
    predicted = known.prediction.labels
    truth = known.labels if known.prediction.tells_classes_apart else predicted
    if ok is None or truth is None:
        return {"passed": None, "passed_high": None}
    rows = {}
    for at, name in enumerate(classes):
        own = truth == at
        rows[name] = _passed(predicted[own], ok[own], groups_among(known.groups, own), classes)
    return {
        "passed": {name: row["passed"] for name, row in rows.items()},
        "passed_high": {name: row["passed_high"] for name, row in rows.items()},
    }


def _passed(predicted: Tensor, ok: Tensor, groups: Groups, classes: Sequence[str]) -> schema.Passed:
    total = len(predicted)
    if not total:
        return {"passed": None, "passed_high": None}
    counts = predicted[ok].bincount(minlength=len(classes)).numpy()
    shown = np.arange(len(classes)) if len(classes) <= MOST_DENSE_CLASSES else np.flatnonzero(counts)
    names = [classes[index] for index in shown.tolist()]
    _, highs = count_intervals(counts[shown], total, groups)
    shares = dict(zip(names, (counts[shown] / total).tolist(), strict=True))
    bounds = dict(zip(names, highs.tolist(), strict=True))
    if len(names) == len(classes):
        return {"passed": shares, "passed_high": bounds}
    _, (high_of_none,) = count_intervals(np.array([0]), total, groups)
    return {"passed": _sparse(shares, 0), "passed_high": _sparse(bounds, high_of_none)}


def _sparse(values: Mapping[str, float], default: float) -> dict[str, float]:
    """The labels that no image got are not written out, and gates still find their value."""
    return defaultdict(partial(float, default), values)
