"""The sources of a run of `finetune`, and their images in a fixed order."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from rlle.data.items import Item
from rlle.data.labels import class_counts
from rlle.data.listing import listed
from rlle.data.repulsion import Sampler
from rlle.data.sources.base import Source
from rlle.errors import InputError


@dataclass(frozen=True)
class Listed:
    training: list[Item]
    calibration: list[Item]


@dataclass(frozen=True)
class TrainingSources:
    training: Source
    calibration: Source | None
    """None calibrates on the training images, held out or out of fold."""
    repulsion: Sequence[Callable[[], Sampler]]
    """Calling one downloads what it needs."""
    unknown: Source | None = None

    def listed(self, *, unlabelled: bool) -> Listed:
        training = listed(in_fixed_order(self.training), labelled=not unlabelled)
        if not training:
            raise InputError(f"No images in {self.training.name}.")
        if self.calibration is None:
            return Listed(training, [])
        return Listed(training, listed(in_fixed_order(self.calibration), class_counts(training)))


def in_fixed_order(source: Source) -> Source:
    """Put a label table's images in the order of a folder's, so that the order of its rows can't change the model."""

    def ordered(part: Source) -> Iterator[Item]:
        items = list(part)
        if part.report and part.report.is_label_table:
            items.sort(key=lambda item: (item.path.split(os.sep), item.label or ""))  # noqa: PTH206
        return iter(items)

    return replace(source, items=(item for part in source.parts or [source] for item in ordered(part)))
