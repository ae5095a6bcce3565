"""The summary of `teach`."""

from rich.console import Group, RenderableType
from rich.text import Text

from rlle.errors import listing
from rlle.reports import schema
from rlle.reports.summaries.layout import facts_grid, figures_table

_TITLES = ["On unseen groups", "images", "groups", "before", "after", "change, in points"]
_COMPARED = {
    "accuracy": "Calibration images, right",
    "taught_accuracy": "Taught images, right",
    "unknowns_caught": "Taught unknowns, caught",
}


def teach_summary(report: schema.TeachReport) -> RenderableType:
    taught = report["taught"]
    model = report["model"]
    counts = {"labelled image": taught["images"], "unknown": taught["unknown"], "correction": taught["corrected"]}
    counts |= {"checked label": taught["checked"], "forgotten image": taught["forgotten"]}
    lesson = ", ".join(f"{count:,} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)
    if not lesson:
        return facts_grid([("Taught", "nothing new"), ("Unchanged", f"{model['path']}, id {model['id']}")])
    facts = [("Taught", lesson)]
    if taught["images"] + taught["unknown"]:
        facts.append(("Mistakes", f"the model had {taught['mistakes']:,} of those images wrong"))
    if taught["new_classes"]:
        facts.append(("New classes", listing(taught["new_classes"], 10)))
    facts.append(("Saved", f"{model['path']}, id {model['id']}, after {report['seconds']:.0f} s"))

    measured = {_COMPARED[key]: each for key, each in report["comparison"].items() if each["n"]}
    parts: list[RenderableType] = [facts_grid(facts)]
    if measured:
        parts += ["", figures_table(_TITLES, [[title, *_cells(each)] for title, each in measured.items()])]
    if any(each["too_few"] for each in measured.values()):
        parts.append(Text("* Too few groups to tell. Compare on other images, with `rlle evaluate --against`."))
    return Group(*parts)


def _cells(compared: schema.BeforeAndAfter) -> list[str]:
    change = compared["change"]
    gain = "-"
    if change:
        gain = f"{100 * change['value']:+.0f} ({100 * change['low']:+.0f} to {100 * change['high']:+.0f})"
    return [
        f"{compared['n']:,}",
        f"{compared['groups']:,}",
        _count(compared["before_count"]),
        _count(compared["after_count"]),
        gain + " *" * compared["too_few"],
    ]


def _count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"
