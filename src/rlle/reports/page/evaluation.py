"""`evaluate`'s report as one HTML page that needs no other file."""

from collections.abc import Mapping
from pathlib import Path

from rlle.core.intervals import Groups, count_interval
from rlle.data.images.preprocessing import Preprocessing
from rlle.reports import reading, schema
from rlle.reports.figures import Plot
from rlle.reports.grouped import GroupedImages
from rlle.reports.page.galleries import Galleries
from rlle.reports.page.rendering import render


def write_page(
    path: Path,
    report: schema.EvaluateReport,
    plots: list[Plot],
    known: GroupedImages,
    ood: Mapping[str, GroupedImages],
    preprocessing: Preprocessing,
) -> None:
    """Write the page.

    Args:
        path: Where to.
        report: Every figure on the page comes from it.
        plots: Those that were drawn for it.
        known: The test images, for their thumbnails.
        ood: Each OOD set by its name, likewise.
        preprocessing: The model's, so that thumbnails show what it sees.
    """
    figures = report["in_distribution"]
    classes = reading.classes_by_accuracy(figures)
    galleries = Galleries(report["model"]["classes"], preprocessing)
    render(
        path,
        "report.html",
        **{"ambiguous": None, "corruptions": None, "against": None, **report},
        plots={plot.name: (plot, plot.save("svg")) for plot in plots},
        differences=reading.differences(report),
        labels_changed=reading.labels_changed(report) if "change" in report else None,
        flag_tables={table.flag: table for table in reading.flag_tables(report)},
        passing_unknowns={name: reading.passing_unknowns(section) for name, section in report["ood"].items()},
        passing_mistakes=reading.passing_mistakes(figures),
        classes_by_accuracy=classes,
        galleries=galleries.extremes(known, ood),
        mistakes=galleries.mistakes(known, classes),
        count_of=reading.count_of,
        total_of=reading.total_of,
        count_interval=count_interval,
        images_in=reading.images_in,
        class_groups=_groups_by_class(known, report["model"]["classes"]),
        set_groups={name: images.groups for name, images in ood.items()},
    )


def _groups_by_class(known: GroupedImages, classes: list[str]) -> dict[str, Groups]:
    if known.groups is None or known.labels is None:
        return dict.fromkeys(classes)
    return {name: known.groups[known.labels == at] for at, name in enumerate(classes)}
