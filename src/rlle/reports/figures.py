"""Figures as files. They are drawn without pyplot, so no window opens and the caller's settings stay."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from rlle.reports.fonts import make_legible
from rlle.reports.formats import printable
from rlle.runtime.files import write_output

PLOT_FORMATS = ("png", "svg")
# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, GREY = "#0072b2", "#777777"
OTHER_COLOURS = ("#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_INCHES = (4.8, 3.6)
_NAME_WIDTH = 40
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.markerscale": 2,
    "text.parse_math": False,  # A class or a set may have a dollar sign in its name.
    "svg.hashsalt": "rlle",
}


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    explanation: str
    draw: Callable[[Any], None]
    """Gets the `Axes`, or with a `grid` of rows and columns, an array of them."""
    grid: tuple[int, int] | None = None
    size: tuple[float, float] | None = None
    """Of the axes alone, in inches. The figure then grows to hold their labels."""

    @property
    def is_wide(self) -> bool:
        return self.size is not None and self.size[0] > _INCHES[0]

    def save(self, kind: str) -> bytes:
        file = io.BytesIO()
        with mpl.rc_context(mpl.rcParamsDefault | _STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            rows, columns = self.grid or (1, 1)
            if self.size:
                figure = Figure(self.size)
                figure.subplots_adjust(left=0, bottom=0, right=1, top=1)
                mpl.rcParams["savefig.bbox"] = "tight"
            else:
                figure = Figure((_INCHES[0] * columns, _INCHES[1] * rows), layout="constrained")
            self.draw(figure.subplots(rows, columns, squeeze=not self.grid))
            make_legible(figure, kind)
            figure.savefig(file, format=kind, dpi=200, metadata={"Date": None} if kind == "svg" else None)
        return file.getvalue()


def wrapped(name: str) -> str:
    """Break a long name into lines. Cut short, it might look like another."""
    return textwrap.fill(printable(name), _NAME_WIDTH)


def write_plots(plots: Iterable[Plot], folder: Path) -> None:
    for plot in plots:
        for kind in PLOT_FORMATS:
            write_output(folder / f"{plot.name}.{kind}", plot.save(kind))


def draw_curves(axes: Axes, across: Sequence[float], curves: Mapping[str, ArrayLike]) -> None:
    """Draw each named [seeds, points] as its mean, with a band of one deviation."""
    for (name, seeds), colour, dashes in zip(curves.items(), cycle((BLUE, *OTHER_COLOURS)), cycle(("-", "--", "-."))):
        values = np.asarray(seeds, float)
        mean, deviation = values.mean(0), values.std(0, ddof=int(len(values) > 1))
        axes.plot(across, mean, dashes, color=colour, label=name)
        axes.fill_between(across, mean - deviation, mean + deviation, color=colour, alpha=0.12, linewidth=0)
