"""Whether the user's network gets what it got in training: the pictures' framing, and the order of its classes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from rlle.data.labels import class_indices
from rlle.data.names import canonical
from rlle.errors import listing
from rlle.inference.features import ROWS_AT_ONCE, Features
from rlle.models.building import HeadlessBackbone
from rlle.runtime.events import log

# Another order is suspected if it gains this much accuracy, on enough images for that not to be luck.
_LARGE_GAIN = 0.2
_LEAST_IMAGES_PER_CLASS = 3


@dataclass(frozen=True)
class OwnHead:
    """The classifier that the user trained, which maps the backbone's features to logits."""

    layers: nn.Module
    classes: list[str]

    @property
    def is_numbered(self) -> bool:
        return self.classes == [str(index) for index in range(len(self.classes))]

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        return torch.cat([self.layers(part) for part in features.split(ROWS_AT_ONCE)])


def warn_of_numbered_outputs(network: HeadlessBackbone) -> None:
    """Beyond ten classes, the order of numbers is not that of their names."""
    if not network.named and len(network.classes) > 10:
        log.warning(
            "The outputs are named 0 to %d, in order. If the network was trained on numbered folders, its order is "
            "probably 0, 1, 10, 11, 2 and so on. Give the names with --classes.",
            len(network.classes) - 1,
        )


def show_accuracy(head: OwnHead, images: Features, *, strict: bool = False) -> None:
    """Say how many labelled images the network's own `head` gets right, and warn if another order does far better.

    With `strict`, a label that the network lacks is an error. Else such images, and those without one, mean silence.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    labels = [canonical(item.label or "") for item in images.items]
    outputs = list(map(canonical, head.classes))
    names = sorted(set(labels))
    assumed = ""
    if head.is_numbered and len(names) == len(outputs) and not set(names) <= set(outputs):
        outputs = names
        assumed = ", if its outputs are the classes in alphabetical order"
    if strict:
        class_indices(images.items, outputs, "--data")
    if not set(names) <= set(outputs):
        return
    predicted = head.logits(images.values).argmax(1)
    rows = {name: at for at, name in enumerate(names)}
    columns = {name: at for at, name in enumerate(outputs)}
    confusion = np.zeros((len(names), len(outputs)), int)
    np.add.at(confusion, (np.array([rows[label] for label in labels]), predicted.numpy()), 1)
    accuracy = sum(confusion[row, columns[name]] for name, row in rows.items()) / len(labels)
    log.info(
        "Your network's own accuracy on these %s images is %.1f%%%s. If you expect more, check --classes, --framing, "
        "--image-size, --mean and --std.",
        f"{len(labels):,}",
        100 * accuracy,
        assumed,
    )
    matched = linear_sum_assignment(confusion, maximize=True)
    best = confusion[matched].sum() / len(labels)
    if best > max(accuracy + _LARGE_GAIN, 0.5) and len(labels) >= _LEAST_IMAGES_PER_CLASS * len(names):
        moved = sorted((at, name) for name, at in zip(names, matched[1], strict=True) if at != columns[name])
        (log.info if assumed else log.warning)(
            "The order of the classes looks wrong: the accuracy is %.0f%% if output %s. Give the order with --classes.",
            100 * best,
            listing(f"{at} is {name}" for at, name in moved),
        )
