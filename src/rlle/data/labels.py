"""Class names, and their place in a model. Labels always go by name, never by position."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from rlle.data.items import BrokenItem, FileItem, Item
from rlle.data.names import canonical
from rlle.data.sources.resolve.patterns import labels_in, suggested_pattern
from rlle.errors import InputError, did_you_mean, listing
from rlle.runtime.events import log

EXAMPLE = "(unknown)"
"""The label of an example of an unknown, once its source is listed. Users may write it without the brackets."""
_NAMELESS_CLASS = "known"


def folded(name: str) -> str:
    return canonical(name).strip().casefold()


def unknown_label(classes: Iterable[str]) -> str:
    """Return what users write for an example of an unknown. The brackets are for a model with a class of that name."""
    return EXAMPLE if "unknown" in map(folded, classes) else "unknown"


def apart_from_examples(items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Return the images of the classes, and the examples of unknowns without their label."""
    examples = without_labels(item for item in items if item.label == EXAMPLE)
    return [item for item in items if item.label != EXAMPLE], examples


def without_labels(items: Iterable[Item]) -> list[Item]:
    return [replace(item, label=None) for item in items]


def class_counts(items: Iterable[Item]) -> Counter[str]:
    return Counter(canonical(item.label) for item in items if item.label is not None)


def labelled_only(items: list[Item], source: str) -> list[Item]:
    """Leave out, with a warning, the images without a label in a source where others have one."""
    loose = {item for item in items if item.label is None and not isinstance(item, BrokenItem)}
    if not loose or not class_counts(items):
        return items
    log.warning("Leaving out what has no class in %s: %s.", source, listing(sorted(item.path for item in loose), 3))
    return [item for item in items if item not in loose]


def class_indices(items: Sequence[Item], classes: Sequence[str], source: str) -> list[int] | None:
    """Return each image's index in `classes`, or None if the images have no labels."""
    names = [canonical(item.label) for item in items if item.label is not None]
    index = {canonical(name): position for position, name in enumerate(classes)}
    if unknown := sorted(set(names) - index.keys()):
        raise InputError(
            f"{source} has classes that the model doesn't know: {listing(unknown)}. It knows {listing(classes)}."
            f"{did_you_mean(unknown[0], classes, 1) or ' Rename or remove them.'}"
        )
    return [index[name] for name in names] or None


def label_tensor(items: Sequence[Item], classes: Sequence[str], source: str = "The data") -> Tensor | None:
    indices = class_indices(items, classes, source)
    return None if indices is None else torch.tensor(indices)


def training_classes(items: Sequence[Item], source: str) -> list[str]:
    """Return the classes to train on, in order of name.

    Args:
        items: The training images.
        source: Their name, for the error if they have no labels.
    """
    classes = sorted(class_counts(items))
    if not classes:
        raise InputError(
            f"{source} has no classes: {_ways_to_label(items, source)}. To take its images for one class, add "
            "--novelty local. To keep a classifier's own classes, add --unlabelled."
        )
    return classes


def seem_to_have_classes(items: Sequence[Item], group_column: str | None) -> bool:
    """Say whether images without labels probably have some: in a table's columns, or as words in their names.

    Args:
        items: The images.
        group_column: A column that is known to hold something else.
    """
    if set(items[0].columns or ()) - {group_column}:
        return True
    paths = [item.path for item in items if isinstance(item, FileItem)]
    pattern = suggested_pattern(paths)
    # With digits, it is more likely a camera or an exposure.
    return pattern is not None and not any(map(str.isdecimal, "".join(filter(None, labels_in(paths, pattern)))))


def class_name_of(source: str) -> str:
    """Name the one class of a `source` without labels, after its folder or its file."""
    path = Path(os.path.abspath(source))  # noqa: PTH100
    name = path.name if os.path.isdir(path) else path.stem if os.path.isfile(path) else ""  # noqa: PTH112, PTH113
    return canonical(name) or _NAMELESS_CLASS


def with_label(items: Iterable[Item], label: str) -> list[Item]:
    return [replace(item, label=label) for item in items]


def _ways_to_label(items: Sequence[Item], source: str) -> str:
    advice = "put each in its own subfolder"
    if items and not items[0].label and (columns := list(items[0].columns or ())):
        return f"choose the label column among {listing(columns)}, as in '{source}#{columns[0]}'"
    if items and (pattern := suggested_pattern([item.path for item in items if isinstance(item, FileItem)])):
        return f"{advice}, or take them from the files' names by writing '{pattern}'"
    return f"{advice}, add a label table, or take them from the files' names, as in 'photos/{{label}}_*.jpg'"
