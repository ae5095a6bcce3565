"""The figures of each class, and the classes for which a stated rate clearly fails."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import beta
from torch import Tensor

from rlle.core.intervals import Groups, independent_count
from rlle.errors import listing
from rlle.inference.scorer import ScoredImages
from rlle.reports import schema
from rlle.settings import Targets

MOST_DENSE_CLASSES = 100
_FEWEST_MISTAKES = 2  # One wrong image says nothing about a class.
_LEVEL = 0.025  # For all classes together, as for one end of a 95% interval.


def per_class_section(known: ScoredImages, classes: Sequence[str]) -> dict[str, schema.ClassFigures] | None:
    if (labels := known.labels) is None:
        return None
    counts = labels.bincount(minlength=len(classes)).tolist()

    def shares(hits: Tensor | None) -> list[float | None]:
        sums = [None] * len(classes) if hits is None else labels[hits].bincount(minlength=len(classes)).tolist()
        return [total / n if n and total is not None else None for total, n in zip(sums, counts, strict=True)]

    columns = zip(classes, counts, *map(shares, (known.correct, known.unknown, known.covered)), strict=True)
    return {
        name: {"n": n, "accuracy": accuracy, "false_alarm_rate": alarms, "coverage": coverage}
        for name, n, accuracy, alarms, coverage in columns
    }


def confusion_section(known: ScoredImages, classes: Sequence[str]) -> dict[str, dict[str, int]] | None:
    """Count the images by true, and then by predicted class. With many classes, the zeros are left out."""
    if known.labels is None:
        return None
    zeros = dict.fromkeys(classes if len(classes) <= MOST_DENSE_CLASSES else (), 0)
    rows: dict[str, dict[str, int]] = {name: Counter(zeros) for name in classes}
    for true, predicted in zip(known.labels.tolist(), known.prediction.labels.tolist(), strict=True):
        rows[classes[true]][classes[predicted]] += 1
    return rows


def most_confused(confusion: Mapping[str, Mapping[str, int]], limit: int) -> list[str]:
    """Return all classes, or those of the most frequent mistakes with each pair side by side."""
    if len(confusion) <= limit:
        return list(confusion)
    cells = [(count, true, label) for true, row in confusion.items() for label, count in row.items() if count]
    cells.sort(key=lambda cell: (cell[1] == cell[2], -cell[0]))
    return list(dict.fromkeys(name for _, *pair in cells for name in pair))[:limit]


def hardly_learnt(labels: Tensor, predicted: Tensor, classes: Sequence[str]) -> list[str]:
    """Return a warning that names the classes whose images mostly get another label, if there are any.

    Args:
        labels: The true classes, [images].
        predicted: The model's labels, [images].
        classes: The names of both.
    """
    wrong = predicted != labels
    counts = labels.bincount(minlength=len(classes)).tolist()
    mistakes = labels[wrong].bincount(minlength=len(classes)).tolist()
    weak = [at for at, n in enumerate(counts) if mistakes[at] >= _FEWEST_MISTAKES and mistakes[at] > n / 2]
    if not weak:
        return []
    weak.sort(key=lambda at: -mistakes[at] / counts[at])

    def described(at: int) -> str:
        taken_for = predicted[wrong & (labels == at)].bincount()
        right = f"{counts[at] - mistakes[at]:,} of {counts[at]:,} right"
        return f"{classes[at]} ({right}, {int(taken_for.max()):,} taken for {classes[int(taken_for.argmax())]})"

    return [
        f"The model has hardly learnt {listing(map(described, weak))}. The accuracy over all images hides this. More "
        "training images of such a class help."
    ]


def class_warnings(
    labels: Tensor,
    unknown: Tensor,
    covered: Tensor | None,
    classes: Sequence[str],
    targets: Targets,
    slack: float = 1,
    groups: Groups = None,
) -> list[str]:
    """Name the classes that fail significantly more than `slack` times as often as the target allows."""
    counts = labels.bincount(minlength=len(classes)).numpy()
    worth = np.ones(len(classes))  # Of one image of each class.
    if groups is not None:
        for at in np.flatnonzero(counts).tolist():
            worth[at] = independent_count(counts[at], groups[labels == at]) / counts[at]

    def worst(failed: Tensor, allowed: float) -> list[tuple[str, int, int]]:
        failures = labels[failed].bincount(minlength=len(classes)).numpy()
        # The binomial tail, for counts that need not be whole.
        tails = beta.cdf(min(1, slack * allowed), worth * failures, worth * (counts - failures) + 1)
        p_values = np.where(failures == 0, 1, tails) * np.count_nonzero(counts)
        return [(classes[at], failures[at], counts[at]) for at in np.argsort(p_values) if p_values[at] < _LEVEL]

    warnings = []
    if covered is not None and (found := worst(~covered, 1 - targets.coverage)):
        named = listing(f"{name} ({1 - missed / n:.0%} of {n})" for name, missed, n in found)
        advice = "Run `rlle calibrate` on images like these." if targets.per_class else "Score with --per-class."
        warnings.append(f"The coverage is clearly below {100 * targets.coverage:g}% for {named}. {advice}")
    if found := worst(unknown, targets.false_alarm):
        named = listing(f"{name} ({alarms / n:.0%} of {n})" for name, alarms, n in found)
        warnings.append(
            f"False alarms are clearly above {100 * targets.false_alarm:g}% for {named}. More training images of "
            "such a class help."
        )
    return warnings
