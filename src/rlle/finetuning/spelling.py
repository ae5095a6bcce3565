"""Read a lesson's labels as the model spells its classes."""

from collections.abc import Sequence
from dataclasses import replace

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.data.items import Item
from rlle.data.labels import EXAMPLE, class_counts, folded
from rlle.data.names import canonical
from rlle.errors import InputError, listing
from rlle.runtime.events import log


def spelt_as_in(items: Sequence[Item], checkpoint: Checkpoint, *, exact: bool) -> list[Item]:
    """Give each label the model's spelling, unless it is `exact`. Take the label off each example of an unknown."""
    classes = [canonical(name) for name in checkpoint.classifier.classes]
    meanings = {folded(name): name for name in classes}
    spelling: dict[str, str | None] = {"": None, EXAMPLE: None}
    for given in sorted(class_counts(items).keys() - spelling.keys()):
        spelling[given] = given if exact or given in classes else meanings.setdefault(folded(given), given)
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
