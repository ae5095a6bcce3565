"""The report's plots."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import roc_curve
from torch import Tensor

from rlle.core.metrics import accuracy_when_rejecting, reliability
from rlle.inference.scorer import ScoredImages
from rlle.reports import schema
from rlle.reports.figures import BLUE, GREY, OTHER_COLOURS, Plot, wrapped
from rlle.reports.page.confusion import confusion_plot

_MOST_POINTS = 1000
_LEAST_NATS = 1e-12
_PALE_BLUE = "#9cc8e0"
_ALARM_TICKS = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)


@dataclass(frozen=True)
class _Series:
    name: str
    colour: str
    images: ScoredImages


def plots_of(
    report: schema.EvaluateReport,
    known: ScoredImages,
    others: Mapping[str, ScoredImages],
    ambiguous: ScoredImages | None,
) -> list[Plot]:
    """Return every plot that the report has the data for.

    Args:
        report: That of `evaluate`.
        known: The test images.
        others: Each OOD set by its name.
        ambiguous: The ambiguous images, if any were given.
    """
    named = [*others.items(), *([("ambiguous", ambiguous)] if ambiguous else [])]
    series = [_Series("test images", BLUE, known)]
    series += [_Series(name, OTHER_COLOURS[n % len(OTHER_COLOURS)], images) for n, (name, images) in enumerate(named)]
    return list(_plots(report, series, series[1 : len(others) + 1]))


def _plots(report: schema.EvaluateReport, series: list[_Series], ood: list[_Series]) -> Iterator[Plot]:
    known = series[0].images
    yield Plot(
        "novelty",
        "How novel each set looks",
        "The less the sets overlap, the better."
        + ("" if report["novelty_threshold"] is None else " Images right of the dashed line are called unknown."),
        partial(_histograms, series, report["novelty_threshold"], report["model"]["novelty"]),
    )
    if ood:
        explanation = "Up and to the left is better. The small rates are drawn wider."
        if report["operating_points"]["false_alarm"]:
            explanation = (
                f"Each dot is what one value of --false-alarm gives, and the ring is the one in use. {explanation}"
            )
        yield Plot("roc", "Catches and false alarms (ROC)", explanation, partial(_roc, report, known, ood))
    if len(report["model"]["classes"]) > 1:
        yield Plot(
            "uncertainty",
            "Two kinds of uncertainty",
            "Each dot is an image. Further right, it fits several classes; further up, it is unlike the training "
            "images.",
            partial(_uncertainties, series),
        )
    if (correct := known.correct) is not None:
        yield Plot(
            "reliability",
            "Is the confidence honest?",
            "On the diagonal, 80% confidence means right 80% of the time. Larger dots stand for more images.",
            partial(_reliability, known.confidence, correct),
        )
        yield Plot(
            "rejection",
            "Setting doubtful images aside",
            "The most doubtful go first. The faster the curve rises, the better the score ranks mistakes. It is drawn "
            "with hindsight, so no flag promises these figures.",
            partial(_rejection, known, correct),
        )
    if correct is not None and known.unknown is not None:
        yield Plot(
            "automation",
            "How much can be automated?",
            "The share of the test images that is ok at each value of --max-error. The dark bar is the one in use.",
            partial(_automation, report),
        )
    if confusion := report["in_distribution"]["confusion"]:
        yield confusion_plot(confusion)
    if (shift := report.get("corruptions")) and shift["mean"]["accuracy"] is not None:
        figures: tuple[tuple[schema.ShiftFigure, str, str], ...] = (
            ("accuracy", "Accuracy", "Thin lines are single corruptions, and the thick one is their mean."),
            ("ece", "Calibration error", "ECE, the mean gap between confidence and accuracy. Lower is better."),
        )
        for key, title, explanation in figures:
            yield Plot(f"severity-{key}", f"{title} by severity", explanation, partial(_by_severity, shift, key, title))


def _histograms(series: list[_Series], threshold: float | None, novelty: str, axes: Axes) -> None:
    # Entropies span many orders of magnitude.
    in_nats = novelty in ("epistemic", "total")
    scale = _log_nats if in_nats else np.asarray
    values = [scale(each.images.prediction.novelty.numpy()) for each in series]
    low, high = min(np.quantile(each, 0.005) for each in values), max(np.quantile(each, 0.995) for each in values)
    bins = np.histogram_bin_edges([low, high], 40)
    handles = []
    for each, scores in zip(series, values, strict=True):
        shares = np.histogram(scores.clip(low, high), bins)[0] / len(scores)
        axes.stairs(shares, bins, fill=True, color=each.colour, alpha=0.25)
        handles.append(axes.stairs(shares, bins, color=each.colour, linewidth=1.5))
    if threshold is not None:
        axes.axvline(float(scale(np.array(threshold))), color=GREY, linestyle="--")
    axes.set(xlabel="novelty (log10)" if in_nats else "novelty", ylabel="share of the set")
    axes.yaxis.set_major_formatter(_percent)
    _legend(axes, handles, [each.name for each in series])


def _roc(report: schema.EvaluateReport, known: ScoredImages, ood: list[_Series], axes: Axes) -> None:
    points = report["operating_points"]["false_alarm"] or []
    handles = []
    for each in ood:
        scores = np.concatenate([known.prediction.novelty, each.images.prediction.novelty])
        alarms, caught, _ = roc_curve(np.arange(len(scores)) >= len(known.items), scores, drop_intermediate=False)
        handles += axes.plot(alarms, caught, color=each.colour)
        across = [point["false_alarm_rate"] for point in points]
        up = [point["caught"][each.name] for point in points]
        axes.scatter(across, up, s=24, color=each.colour, clip_on=False, zorder=3)
        if points:
            in_use = [point["target"] for point in points].index(report["targets"]["false_alarm"])
            axes.scatter(across[in_use], up[in_use], s=130, facecolors="none", edgecolors=each.colour, clip_on=False)
    guessing = np.linspace(0, 1, 201)
    axes.plot(guessing, guessing, color=GREY, linestyle=":", zorder=0)
    # Choices are made below 10%, which a linear axis would squeeze into its first tenth.
    axes.set_xscale("symlog", linthresh=0.01, linscale=0.3)
    axes.set_xticks(_ALARM_TICKS)
    axes.minorticks_off()
    axes.grid(color="#e6eaef")
    axes.set(xlabel="false alarms among the test images", ylabel="unknowns caught")
    axes.set(xlim=(-0.001, 1), ylim=(-0.02, 1.02), axisbelow=True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_percent)
    _legend(axes, handles, [each.name for each in ood])


def _uncertainties(series: list[_Series], axes: Axes) -> None:
    handles = []
    for each in series:
        uncertainty, step = each.images.prediction.uncertainty, math.ceil(len(each.images.items) / _MOST_POINTS)
        across, up = uncertainty.aleatoric[::step], _log_nats(uncertainty.epistemic[::step].numpy())
        handles.append(axes.scatter(across, up, s=9, color=each.colour, alpha=0.55, linewidths=0, rasterized=True))
    axes.set(xlabel="aleatoric (nats)", ylabel="epistemic (log10 nats)")
    _legend(axes, handles, [each.name for each in series])


def _reliability(confidence: Tensor, correct: Tensor, axes: Axes) -> None:
    confidences, accuracies, counts = reliability(confidence, correct)
    axes.plot(confidences, accuracies, color=BLUE, alpha=0.3)
    axes.scatter(confidences, accuracies, s=8 + 250 * (counts / counts.sum()).sqrt(), color=BLUE, clip_on=False)
    _unit_square(axes, "confidence", "accuracy")


def _rejection(known: ScoredImages, correct: Tensor, axes: Axes) -> None:
    rejected = np.arange(len(correct)) / len(correct)
    handles = [
        *axes.plot(rejected, accuracy_when_rejecting(-known.confidence, correct), color=BLUE),
        *axes.plot(rejected, accuracy_when_rejecting(known.prediction.novelty, correct), color=OTHER_COLOURS[0]),
        *axes.plot(rejected, accuracy_when_rejecting(~correct, correct), color=GREY, linestyle=":"),
    ]
    axes.set(xlabel="share set aside", ylabel="accuracy on the rest")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_percent)
    _legend(axes, handles, ["by confidence", "by novelty", "best possible"])


def _automation(report: schema.EvaluateReport, axes: Axes) -> None:
    shares = {str(point["target"]): point["ok_share"] for point in report["operating_points"]["max_error"] or ()}
    in_use = str(report["targets"].get("max_error", "none"))
    shares.setdefault(in_use, report["in_distribution"]["ok_share"] or 0)
    colours = [BLUE if value == in_use else _PALE_BLUE for value in shares]
    bars = axes.bar(range(len(shares)), list(shares.values()), width=0.7, color=colours, tick_label=list(shares))
    axes.bar_label(bars, [f"{share:.1%}" for share in shares.values()], padding=2, fontsize=9)
    axes.set(xlabel="--max-error", ylabel="automated (ok)", ylim=(0, 1.07))
    axes.yaxis.set_major_formatter(_percent)


def _by_severity(shift: schema.Corruptions, key: schema.ShiftFigure, title: str, axes: Axes) -> None:
    clean = shift["by_severity"]["0"][key]
    for row in shift["by_corruption"].values():
        axes.plot(np.array([clean, *(cell[key] for cell in row.values())]), color=GREY, alpha=0.35, linewidth=0.8)
    axes.plot(np.array([cell[key] for cell in shift["by_severity"].values()]), "o-", color=BLUE, linewidth=2.5)
    axes.set(xlabel="severity (0 is the clean images)", ylabel=title, ylim=(0, None))
    axes.yaxis.set_major_formatter(_percent)


def _unit_square(axes: Axes, across: str, up: str) -> None:
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", zorder=0)
    axes.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_percent)


def _legend(axes: Axes, handles: list[Any], names: list[str]) -> None:
    names = list(map(wrapped, names))
    columns = max(1, 56 // (max(map(len, names)) + 3))
    axes.legend(
        handles, names, loc="lower left", bbox_to_anchor=(-0.1, 1), ncols=columns, handlelength=1, columnspacing=1
    )


def _percent(share: float, _position: float) -> str:
    return f"{100 * share:g}%"


def _log_nats(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.log10(np.maximum(values, _LEAST_NATS)))
