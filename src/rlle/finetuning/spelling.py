"""Read a lesson's labels as the model spells its classes."""

from collections.abc import Sequence
from dataclasses import replace

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.data.items import Item
from rlle.data.labels import class_counts
from rlle.data.names import canonical
from rlle.errors import InputError, listing
from rlle.runtime.events import log

_UNKNOWN = "unknown"
_UNKNOWN_IF_TAKEN = "(unknown)"  # For a model that has a class called "unknown".


def unknown_label(classes: Sequence[str]) -> str:
    """Return the label that marks an example of an unknown for a model with these classes."""
    return _UNKNOWN_IF_TAKEN if _UNKNOWN in map(_folded, classes) else _UNKNOWN


def spelt_as_in(items: Sequence[Item], checkpoint: Checkpoint, *, exact: bool) -> list[Item]:
    """Give each label the model's spelling, unless it is `exact`. Take the label off each example of an unknown."""
    classes = [canonical(name) for name in checkpoint.classifier.classes]
    meanings: dict[str, str | None] = {_UNKNOWN: None, _UNKNOWN_IF_TAKEN: None}
    meanings |= {_folded(name): name for name in classes}
    spelling: dict[str, str | None] = {}
    for given in class_counts(items):
        meant = given if given in classes else meanings.setdefault(_folded(given), given)
        spelling[given] = given if exact and meant else meant
    changed = [f"{given} as {meant}" for given, meant in spelling.items() if meant and meant != given]
    if changed:
        log.warning("Reading the label %s.", listing(changed))
    new = sorted({meant for meant in spelling.values() if meant and meant not in classes})
    if new and not checkpoint.kind.learns_labels and checkpoint.training:
        raise InputError(
            f"This model keeps its pretrained layer, so it can't learn {listing(new)}. Train new heads on labelled "
            "images with `rlle finetune`, or teach only examples of unknowns."
        )
    return [replace(item, label=spelling[canonical(item.label or "")]) for item in items]


def _folded(name: str) -> str:
    return canonical(name).strip().casefold()
