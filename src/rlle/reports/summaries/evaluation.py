"""The summary of `evaluate`."""

from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType

from rlle.reports import reading, schema
from rlle.reports.summaries.layout import facts_grid, figures_table, percent

Facts = list[tuple[str, str]]

_MOST_NAMED = 3
_SHIFT_ROWS: tuple[tuple[str, schema.ShiftFigure, str], ...] = (
    ("accuracy", "accuracy", ".1%"),
    ("NLL", "nll", ".3f"),
    ("ECE", "ece", ".3f"),
    ("unknown", "unknown", ".1%"),
)


def evaluation_summary(report: schema.EvaluateReport) -> RenderableType:
    """Return the main figures, for a terminal. What is null in the report is left out.

    Args:
        report: That of `evaluate`.
    """
    parts: list[RenderableType] = [facts_grid([*_verdict_facts(report), *_label_facts(report)])]
    for table in (_changes(report), *_operating_points(report), _scores(report), _ambiguous(report), _shift(report)):
        if table is not None:
            parts += ["", table]
    return Group(*parts)


def _verdict_facts(report: schema.EvaluateReport) -> Facts:
    known = report["in_distribution"]
    facts = [("Images", f"{reading.images_in(known)} from {known['source']}")]
    if known["verdicts"] is None:
        return facts
    caught = []
    passing = []
    for name, each in report["ood"].items():
        caught.append(_counted(each["caught"], each["intervals"]["caught"], each["n"], name))
        labels = [f"{share.count:,} as {share.label}" for share in reading.passing_unknowns(each)]
        passing.append(_counted(each["ok_share"], each["intervals"]["ok_share"], each["n"], name))
        if labels and len(report["model"]["classes"]) > 1:
            passing[-1] += f"; {_first_few(labels)}"
    facts += _under("Unknowns caught", caught)
    facts += _estimate(report, "False alarms", "false_alarm_rate", "false_alarm")
    facts += _estimate(report, "Automated (ok)", "ok_share")
    facts += _estimate(report, "Errors among ok", "ok_error", "max_error")
    facts += _under("Unknowns that are ok", passing or ["not measured; add --ood"])
    wrong = [
        f"{each.count:,} of {each.total:,} {each.truth} as {each.label}" for each in reading.passing_mistakes(known)
    ]
    if wrong:
        facts.append(("Wrong, yet ok", _first_few(wrong)))
    return facts


def _label_facts(report: schema.EvaluateReport) -> Facts:
    known = report["in_distribution"]
    facts = _estimate(report, "Accuracy", "accuracy")
    weakest = [
        f"{each.name} {each.right:,} of {each.total:,} right"
        for each in reading.classes_by_accuracy(known)
        if each.mistakes
    ]
    if weakest:
        facts.append(("Least accurate", _first_few(weakest)))
    facts += _estimate(report, "Coverage", "coverage", "coverage")
    if known["accuracy"] is not None:
        facts.append(("NLL, ECE", f"{known['nll']:.3f}, {known['ece']:.3f}"))
    return facts


def _estimate(report: schema.EvaluateReport, title: str, key: schema.Estimate, target: str = "") -> Facts:
    known = report["in_distribution"]
    interval = known["intervals"][key]
    if interval is None:
        return []
    text = _counted(known[key], interval, reading.total_of(known, key))
    if target in report["targets"]:
        text += f"; target {100 * report['targets'][target]:g}%"
    return [(title, text)]


def _counted(share: float | None, interval: schema.Interval | None, total: int, name: str = "") -> str:
    assert share is not None and interval is not None
    where = f" of {name}" if name else ""
    ends = f"{100 * interval['low']:.1f} to {100 * interval['high']:.1f}"
    return f"{percent(share)}{where} ({ends}), {reading.count_of(share, total):,} of {total:,}"


def _first_few(parts: Sequence[str]) -> str:
    return ", ".join(parts[:_MOST_NAMED]) + (", ..." if len(parts) > _MOST_NAMED else "")


def _under(title: str, lines: Sequence[str]) -> Facts:
    return [("" if number else title, line) for number, line in enumerate(lines)]


def _changes(report: schema.EvaluateReport) -> RenderableType | None:
    if "against" not in report:
        return None
    rows = [
        [each.title, percent(each.before), percent(each.after), each.points, each.ends, each.judgement]
        for each in reading.differences(report)
    ]
    titles = ["Against the earlier model", "earlier", "now", "points", "interval", ""]
    changed = facts_grid([("Labels changed", f"{reading.labels_changed(report)} of the images")])
    return Group(figures_table(titles, rows), changed)


def _operating_points(report: schema.EvaluateReport) -> list[RenderableType]:
    tables: list[RenderableType] = []
    for table in (part for whole in reading.flag_tables(report) for part in whole.parts()):
        titles = [table.flag, *table.titles, *(f"{name} {table.of_unknowns}" for name in table.sets)]
        rows = [
            [row.value + " (in use)" * row.in_use, *map(percent, [*row.shares, *row.unknowns.values()])]
            for row in table.rows
        ]
        tables.append(figures_table(titles, rows))
    return tables


def _scores(report: schema.EvaluateReport) -> RenderableType | None:
    ood = report["ood"]
    if not ood:
        return None
    sizes = ["images", *map(reading.images_in, ood.values())]
    return figures_table(["OOD set", *ood], [sizes, *_auroc_rows(ood)])


def _ambiguous(report: schema.EvaluateReport) -> RenderableType | None:
    ambiguous = report.get("ambiguous")
    if ambiguous is None:
        return None
    found = f"{ambiguous['n']:,} images"
    if ambiguous["aleatoric_auroc"] is not None:
        found += f", aleatoric AUROC {ambiguous['aleatoric_auroc']:.3f}"
    facts = facts_grid([("Ambiguous", found)])
    if not ambiguous["ood"]:
        return facts
    return Group(facts, figures_table(["Against them", *ambiguous["ood"]], _auroc_rows(ambiguous["ood"])))


def _shift(report: schema.EvaluateReport) -> RenderableType | None:
    corruptions = report.get("corruptions")
    if corruptions is None:
        return None
    cells = corruptions["by_severity"]
    rows = [
        [title, *("-" if cell[key] is None else format(cell[key], style) for cell in cells.values())]
        for title, key, style in _SHIFT_ROWS
        if corruptions["mean"][key] is not None
    ]
    return figures_table(["Corruption severity", *cells], rows)


def _auroc_rows(sets: Mapping[str, schema.Comparison]) -> list[list[str]]:
    rows = []
    for score in next(iter(sets.values()))["scores"]:
        detections = [each["scores"][score] for each in sets.values()]
        if aurocs := [f"{detection['auroc']:.3f}" for detection in detections if detection]:
            rows.append([f"AUROC of {score}", *aurocs])
    return rows
