"""List a source in full, say in one line how it was understood, and warn of classes that may be none."""

import re
from collections.abc import Collection, Sequence

from rlle.data.items import Item
from rlle.data.labels import class_counts, labelled_only, without_labels
from rlle.data.masks import warn_of_masks
from rlle.data.names import canonical
from rlle.data.slips import without_slips
from rlle.data.sources.base import Source
from rlle.data.sources.report import Report
from rlle.data.sources.resolve.splits import kind_of, rest_of, words_of
from rlle.errors import listing
from rlle.runtime.events import log
from rlle.runtime.files import EXACT

_STORAGE = ("part", "batch", "fold", "shard", "annotations", "masks", "unlabeled", "unlabelled")
# What labelling tools and people call the images that have no label yet, without the marks between the words.
_NOT_YET_LABELLED = re.compile(
    r"(no(labels?|class|category|tags?)|(un|not|non)(label?led|sorted|classified|categori[sz]ed|tagged|annotated"
    r"|assigned)|to(label|sort|do))(images|data)?"
)


def listed(source: Source, known: Collection[str] = (), *, labelled: bool = True) -> list[Item]:
    """Return the images, less those without a label among labelled ones. The `known` classes are never slips."""
    items = list(source) if labelled else without_labels(source)
    parts = source.parts or [source]
    reports = [part.report for part in parts if part.report]
    if not reports:  # Its caller has listed it before.
        return labelled_only(items, source.name)
    trusted = set(map(canonical, known))
    is_exact = any(part.exact for part in parts)
    if not is_exact:
        items = without_slips(items, trusted, source.name, _how_to_keep_labels(parts))
    items = labelled_only(items, source.name)
    classes = sorted(class_counts(items))
    log.info("%s: %s.", source.name, _summary(items, classes, reports, labelled=labelled))
    warn_of_masks(items, source.name)
    if not is_exact:
        _warn_of_doubtful_classes(classes, trusted, source.name)
    return items


def _how_to_keep_labels(parts: Sequence[Source]) -> str:
    name = "-" if parts[0].live else parts[0].name
    return f"write '{name}{EXACT}'"


def _summary(items: list[Item], classes: list[str], reports: list[Report], *, labelled: bool) -> str:
    line = f"{len(items):,} image{'s' * (len(items) != 1)}"
    if classes:
        line += f" of {len(classes):,} class{'es' * (len(classes) != 1)} ({listing(classes, 3)})"
    splits = dict.fromkeys(split for report in reports for split in report.splits)
    line += f"; the split {listing(splits, 2)}" if splits else "; no split"
    if labelled:
        origins = dict.fromkeys(origin for report in reports for origin in report.origins or ["the folders' names"])
        line += f"; labels from {listing(origins, 2)}" if classes else "; no labels"
    unused = [f"{count:,} in {folder}" for report in reports for folder, count in report.outside_splits.items()]
    if unused:
        line += f"; outside the splits, and not used: {listing(unused, 3)}"
    return line


def _warn_of_doubtful_classes(classes: list[str], known: set[str], source: str) -> None:
    if len(classes) < 2:
        return
    if not known and _look_like_storage(classes):
        log.warning(
            "The classes of %s look like splits or parts of a data set: %s. If so, name one of them, or a label table.",
            source,
            listing(classes),
        )
        return
    for name in classes:
        if name not in known and _NOT_YET_LABELLED.fullmatch("".join(words_of(name))):
            log.warning(
                "%s in %s is taken for a class, but its name says that its images have no label yet. To leave them "
                "out, move that folder away or rename it to .%s; in a table, empty those cells.",
                name,
                source,
                name,
            )


def _look_like_storage(classes: list[str]) -> bool:
    """Tell names that only say where files are kept, such as `images_part_1` and `images_part_2`."""
    kinds = set(map(kind_of, classes))
    if len(kinds) > 1 and None not in kinds:
        return True
    rests = {name: tuple(word for word in rest_of(name) if word not in _STORAGE) for name in classes}
    return len(set(rests.values())) == 1 and all(len(rest) < len(words_of(name)) for name, rest in rests.items())
