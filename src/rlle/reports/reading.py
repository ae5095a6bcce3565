"""How a person reads `evaluate`'s report: counts, rankings and tables. The page and the summary both show these."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from rlle.reports import schema

_MOST_COLUMNS = 5
_Figure = Literal["accuracy", "ok_share", "ok_error", "false_alarm_rate"]
# Each figure's title, and whether more of it is better.
_COMPARED: tuple[tuple[_Figure, str, bool], ...] = (
    ("accuracy", "Accuracy", True),
    ("ok_share", "Automated (ok)", True),
    ("ok_error", "Errors among ok", False),
    ("false_alarm_rate", "False alarms", False),
)


def count_of(share: float, total: int) -> int:
    """Return the number of images behind a share.

    Args:
        share: From 0 to 1.
        total: The images that it is a share of.
    """
    return round(share * total)


def total_of(known: schema.InDistribution, key: schema.Estimate) -> int:
    """Return how many images a figure is a share of.

    Args:
        known: The report's section on the test images.
        key: The figure.
    """
    return count_of(known["ok_share"] or 0, known["n"]) if key == "ok_error" else known["n"]


def images_in(section: schema.InDistribution | schema.ImageSet) -> str:
    groups = section["groups"]
    return f"{section['n']:,}" + (f" in {groups:,} group{'s' * (groups != 1)}" if groups else "")


def labels_changed(report: schema.EvaluateReport) -> str:
    """Return the share in as many digits as it takes to show a single change."""
    percent = 100 * report["change"]["labels_changed"]["value"]
    return f"{percent:.{_decimals(percent)}f}%" if percent else "none"


def _decimals(number: float) -> int:
    return max(1, -math.floor(math.log10(abs(number)))) if number else 1


@dataclass(frozen=True)
class Passing:
    """Of `total` images, `count` are `ok` with a `label` that they should not have."""

    label: str
    count: int
    total: int
    truth: str | None = None


def passing_unknowns(ood: schema.OodSet) -> list[Passing]:
    """Return the labels that a set's images pass with, the most frequent first.

    Args:
        ood: The set's section of the report.
    """
    total = ood["n"]
    found = [Passing(label, count_of(share, total), total) for label, share in (ood["passed"] or {}).items() if share]
    return sorted(found, key=lambda each: -each.count)


def passing_mistakes(known: schema.InDistribution) -> list[Passing]:
    """Return the wrong labels that test images pass with, the largest share of a class first.

    Args:
        known: The report's section on the test images.
    """
    found = []
    for truth, figures in (known["per_class"] or {}).items():
        shares = (known["passed"] or {}).get(truth) or {}
        found += [
            Passing(label, count_of(share, figures["n"]), figures["n"], truth)
            for label, share in shares.items()
            if share and label != truth
        ]
    return sorted(found, key=lambda each: -each.count / each.total)


@dataclass(frozen=True)
class ClassResult:
    name: str
    right: int
    total: int
    figures: schema.ClassFigures
    taken_for: list[tuple[str, int]]
    """Each wrong label with its count, the most frequent first."""

    @property
    def mistakes(self) -> int:
        return self.total - self.right


def classes_by_accuracy(known: schema.InDistribution) -> list[ClassResult]:
    """Return the classes that have test images, the least accurate first.

    Args:
        known: The report's section on the test images.
    """
    found = [
        ClassResult(name, count_of(figures["accuracy"], figures["n"]), figures["n"], figures, _taken_for(known, name))
        for name, figures in (known["per_class"] or {}).items()
        if figures["accuracy"] is not None
    ]
    return sorted(found, key=lambda each: (each.right / each.total, -each.total))


def _taken_for(known: schema.InDistribution, name: str) -> list[tuple[str, int]]:
    row = (known["confusion"] or {})[name]
    return sorted(
        ((label, count) for label, count in row.items() if count and label != name), key=lambda pair: -pair[1]
    )


@dataclass(frozen=True)
class Difference:
    """One figure of the earlier model and of this one."""

    title: str
    before: float
    change: schema.Change
    more_is_better: bool

    @property
    def after(self) -> float:
        return max(0.0, self.before + self.change["value"])

    @property
    def points(self) -> str:
        points = 100 * self.change["value"]
        return f"{points:+.{_decimals(points)}f}"

    @property
    def ends(self) -> str:
        return f"{100 * self.change['low']:+.1f} to {100 * self.change['high']:+.1f}"

    @property
    def judgement(self) -> str:
        if self.change["low"] <= 0 <= self.change["high"]:
            return "can't tell"
        return "better" if (self.change["low"] > 0) == self.more_is_better else "worse"


def differences(report: schema.EvaluateReport) -> list[Difference]:
    """Return the figures that both models have. Without `--against` there are none.

    Args:
        report: That of `evaluate`.
    """
    if "against" not in report:
        return []
    against = report["against"]
    changes = report["change"]
    candidates = [(title, against[key], changes[key], more_is_better) for key, title, more_is_better in _COMPARED]
    for name, figures in against["ood"].items():
        candidates.append((f"Caught of {name}", figures["caught"], changes["ood"][name]["caught"], True))
        candidates.append((f"Ok of {name}", figures["ok_share"], changes["ood"][name]["ok_share"], False))
    if against["new_classes"]:
        before = against["shared_classes"]["accuracy"]
        candidates.insert(1, ("Accuracy on shared classes", before, changes["shared_classes"]["accuracy"], True))
    return [
        Difference(title, before, change, more_is_better)
        for title, before, change, more_is_better in candidates
        if before is not None and change is not None
    ]


@dataclass(frozen=True)
class FlagRow:
    value: str
    """As it is typed after the flag."""
    in_use: bool
    shares: list[float | None]
    """Of the test images, under the table's `titles`."""
    unknowns: dict[str, float | None]
    """Of each OOD set."""


@dataclass(frozen=True)
class FlagTable:
    """The operating points of one flag, with the figures that it moves."""

    flag: str
    titles: list[str]
    of_unknowns: str
    rows: list[FlagRow]

    @property
    def sets(self) -> list[str]:
        return list(self.rows[0].unknowns)

    def parts(self) -> list["FlagTable"]:
        """Return tables that fit a phone or a terminal. The OOD sets that the first has no room for get more."""
        room = _MOST_COLUMNS - len(self.titles)
        parts = [self._of_sets(self.sets[:room])]
        for start in range(room, len(self.sets), _MOST_COLUMNS - 1):
            part = self._of_sets(self.sets[start : start + _MOST_COLUMNS - 1])
            parts.append(replace(part, titles=[], rows=[replace(row, shares=[]) for row in part.rows]))
        return parts

    def _of_sets(self, names: list[str]) -> "FlagTable":
        rows = [replace(row, unknowns={name: row.unknowns[name] for name in names}) for row in self.rows]
        return replace(self, rows=rows)


def flag_tables(report: schema.EvaluateReport) -> list[FlagTable]:
    """Return a table for each flag that has operating points.

    Args:
        report: That of `evaluate`.
    """
    known = report["in_distribution"]
    targets = report["targets"]
    errors: list[_Figure] = [] if known["accuracy"] is None else ["ok_error"]
    titles = {key: title.removesuffix(" (ok)").lower() for key, title, _ in _COMPARED}
    tables = []

    if points := report["operating_points"]["false_alarm"]:
        keys: list[_Figure] = ["false_alarm_rate", "ok_share", *errors]
        rows = [_row(point, targets["false_alarm"], keys, point["caught"]) for point in points]
        tables.append(FlagTable("--false-alarm", [titles[key] for key in keys], "caught", rows))

    if points := report["operating_points"]["max_error"]:
        keys = ["ok_share", *errors]
        rows = [_row(point, targets.get("max_error"), keys, point["unknowns_ok"]) for point in points]
        if "max_error" not in targets:
            passing = {name: each["ok_share"] for name, each in report["ood"].items()}
            rows.append(FlagRow("none", True, [known[key] for key in keys], passing))
        tables.append(FlagTable("--max-error", [titles[key] for key in keys], "ok", rows))
    return tables


def _row(point: schema.OperatingPoint, in_use: float | None, keys: list[_Figure], ood: dict[str, float]) -> FlagRow:
    shares = {
        "ok_share": point["ok_share"],
        "ok_error": point["ok_error"],
        "false_alarm_rate": point["false_alarm_rate"],
    }
    return FlagRow(str(point["target"]), point["target"] == in_use, [shares[key] for key in keys], dict(ood))
