"""List a source in full, leave out what is junk, and say in one line how it was understood."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from rlle.data.addresses import EXACT
from rlle.data.items import Item
from rlle.data.labels import EXAMPLE, class_counts, folded, labelled_only, unknown_label, without_labels
from rlle.data.marks import without_replaced
from rlle.data.masks import without_masks
from rlle.data.names import canonical
from rlle.data.slips import without_slips
from rlle.data.sources.base import Listing, Source
from rlle.data.sources.resolve.splits import kind_of, rest_of, words_of
from rlle.errors import InputError, listing
from rlle.runtime.events import log

_STORAGE = ("part", "batch", "fold", "shard", "annotations", "masks", "unlabeled", "unlabelled")
# What labelling tools and people call the images that have no label yet, without the marks between the words.
NOT_YET_LABELLED = re.compile(
    r"(no(labels?|class|category|tags?)|(un|not|non)(label?led|sorted|classified|categori[sz]ed|tagged|annotated"
    r"|assigned)|to(label|sort|do))(images|data)?"
)


def listed(
    source: Source, known: Collection[str] = (), *, labelled: bool = True, with_examples: bool = False
) -> list[Item]:
    """Return the images, less those without a label among labelled ones.

    Args:
        source: With `:exact`, its images and labels stand as they are.
        known: The model's classes, which are never slips.
        labelled: Whether the labels count.
        with_examples: Keep the images that are labelled `unknown`, under the label `EXAMPLE`.
    """
    items = list(source) if labelled else without_labels(source)
    parts = source.parts or [source]
    listings = [each for part in parts for each in part.opened]
    if not listings:  # Its caller has listed it before.
        return labelled_only(items, source.name)
    items = without_replaced(items, source.name) if labelled else items
    trusted = set(map(canonical, known))
    if not any(part.exact for part in parts):
        as_written = f"write '{'-' if parts[0].live else parts[0].name}{EXACT}'"
        items = without_masks(items, source.name, as_written)
        items = without_slips(_with_examples_marked(items, trusted), trusted, source.name, as_written)
        items = _of_real_classes(items, trusted, source.name, as_written)
    items = labelled_only(items, source.name)
    log.info("%s: %s.", source.name, _summary(items, listings, labelled=labelled))
    return items if with_examples else _without_examples(items, source.name)


def _with_examples_marked(items: list[Item], known: set[str]) -> list[Item]:
    meanings = (EXAMPLE, unknown_label(known))
    marks = {name for name in class_counts(items) if folded(name) in meanings}
    return [replace(item, label=EXAMPLE) if item.label in marks else item for item in items]


def _without_examples(items: list[Item], source: str) -> list[Item]:
    kept = [item for item in items if item.label != EXAMPLE]
    if items and not kept:
        raise InputError(f"Every image of {source} is labelled unknown. Name images of the model's classes.")
    if len(kept) < len(items):
        log.warning("Leaving out the %d images of %s that are labelled unknown.", len(items) - len(kept), source)
    return kept


def _of_real_classes(items: list[Item], known: set[str], source: str, as_written: str) -> list[Item]:
    counts = class_counts(items)
    classes = sorted(counts.keys() - {EXAMPLE})
    if len(classes) < 2:
        return items
    if not known and _look_like_storage(classes):
        raise InputError(
            f"The classes of {source} look like splits or parts of a data set: {listing(classes)}. Name one of them, "
            f"or a label table. If they are classes, {as_written}."
        )
    unsorted = [name for name in classes if name not in known and NOT_YET_LABELLED.fullmatch("".join(words_of(name)))]
    for name in unsorted:
        log.warning(
            "Leaving out the %d images of %s in %s, whose name says that they have no label yet. If it is a class, %s.",
            counts[name],
            name,
            source,
            as_written,
        )
    return [item for item in items if canonical(item.label or "") not in unsorted]


def _look_like_storage(classes: list[str]) -> bool:
    """Tell names that only say where files are kept, such as `images_part_1` and `images_part_2`."""
    kinds = set(map(kind_of, classes))
    if len(kinds) > 1 and None not in kinds:
        return True
    rests = {name: tuple(word for word in rest_of(name) if word not in _STORAGE) for name in classes}
    return len(set(rests.values())) == 1 and all(len(rest) < len(words_of(name)) for name, rest in rests.items())


def _summary(items: list[Item], listings: Sequence[Listing], *, labelled: bool) -> str:
    counts = class_counts(items)
    examples = counts.pop(EXAMPLE, 0)
    line = f"{len(items):,} image{'s' * (len(items) != 1)}"
    if counts:
        line += f" of {len(counts):,} class{'es' * (len(counts) != 1)} ({listing(sorted(counts), 3)})"
    if examples:
        line += f", {examples:,} of them examples of unknowns"
    splits = dict.fromkeys(split for each in listings for split in each.splits)
    line += f"; the split {listing(splits, 2)}" if splits else "; no split"
    if labelled:
        origins = dict.fromkeys(origin for each in listings for origin in each.origins) or ["the folders' names"]
        line += f"; labels from {listing(origins, 2)}" if counts or examples else "; no labels"
    outside = sum((Counter(each.outside_splits) for each in listings), Counter[str]())
    if outside:
        line += f"; outside the splits, and not used: {listing((f'{n:,} in {name}' for name, n in outside.items()), 3)}"
    return line
