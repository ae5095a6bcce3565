"""The confusion plot. It grows with its classes, so that every mistake is in it and no name is cut."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from rlle.reports.classes import most_confused
from rlle.reports.figures import Plot, wrapped

_MOST_CLASSES = 40
# With more classes or longer names, a column has the number of its class's row.
_MOST_NAMED_COLUMNS = 12
_LONGEST_COLUMN_NAME = 14
_LEAST_INCHES = 2.8
_INCHES_A_DIGIT = 0.08
_INCHES_A_LINE = 0.16
_MARGIN_INCHES = 0.07


def confusion_plot(confusion: Mapping[str, Mapping[str, int]]) -> Plot:
    shown = most_confused(confusion, _MOST_CLASSES)
    counts = confusion_counts(confusion, shown)
    names = list(map(wrapped, shown))
    explanation = "Images by their true class and their label. Darker is a larger share of the row."
    if len(shown) < len(confusion):
        names.append("all others")
        explanation += (
            f" These are the {len(shown)} most confused of {len(confusion):,} classes. The last row and column sum up "
            "the mistakes of the others."
        )
    column = _INCHES_A_DIGIT * max(2, len(str(counts.max()))) + _MARGIN_INCHES
    row = _INCHES_A_LINE * max(len(name.splitlines()) for name in names) + _MARGIN_INCHES
    size = (max(_LEAST_INCHES, column * len(names)), max(_LEAST_INCHES, row * len(names)))
    totals = np.array([sum(confusion[name].values()) for name in shown])
    rest = sum(sum(each.values()) for each in confusion.values()) - totals.sum()
    shares = counts / np.append(totals, rest)[: len(names), None].clip(min=1)
    return Plot(
        "confusion", "Which classes are confused?", explanation, partial(_draw, counts, shares, names), size=size
    )


def confusion_counts(confusion: Mapping[str, Mapping[str, int]], shown: list[str]) -> np.ndarray:
    """Return [true class, label]. If there are other classes, one more row and column hold their mistakes."""
    places = {name: at for at, name in enumerate(shown)}
    side = min(len(confusion), len(shown) + 1)
    counts = np.zeros((side, side), int)
    for true, row in confusion.items():
        for label, count in row.items():
            if true in places or label != true:
                counts[places.get(true, -1), places.get(label, -1)] += count
    return counts


def _draw(counts: np.ndarray, shares: np.ndarray, names: list[str], axes: Axes) -> None:
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in np.argwhere(counts).tolist():
        colour = "white" if shares[row, column] > 0.4 else "black"
        axes.text(column, row, str(counts[row, column]), color=colour, ha="center", va="center", fontsize=8)
    places = range(len(names))
    if len(names) <= _MOST_NAMED_COLUMNS and all(len(name) <= _LONGEST_COLUMN_NAME for name in names):
        axes.set_xticks(places, names, rotation=45, ha="right", rotation_mode="anchor", fontsize=9)
        axes.set_yticks(places, names, fontsize=9)
        axes.set(xlabel="label", ylabel="true class")
        return
    axes.set_xticks(places, [str(at + 1) for at in places], fontsize=8)
    axes.set_yticks(places, [f"{name}  {at + 1:2}" for at, name in enumerate(names)], fontsize=9)
    axes.tick_params(top=True, labeltop=True)
    axes.set(xlabel="label, by the number of its row", ylabel="true class")
    for edge in np.arange(len(names) - 1) + 0.5:
        axes.axhline(edge, color="#dde2e8", linewidth=0.4)
        axes.axvline(edge, color="#dde2e8", linewidth=0.4)
