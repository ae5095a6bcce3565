"""The sources of a run of `finetune`, and their images in a fixed order."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from rlle.data.items import Item
from rlle.data.kept import without_doubtful
from rlle.data.labels import apart_from_examples, class_counts
from rlle.data.listing import listed
from rlle.data.repulsion import Sampler
from rlle.data.sources.base import Source
from rlle.errors import InputError


@dataclass(frozen=True)
class Listed:
    training: list[Item]
    calibration: list[Item]
    """If there are none, the training images calibrate, held out or out of fold."""
    examples: list[Item] = field(default_factory=list)
    """Of unknowns."""
    name: str = ""
    calibration_name: str = ""
    data_set: str | None = None
    """The training images' name, if they are built in."""
    exact: bool = False
    """The user vouches for the training images and their labels as they are."""


@dataclass(frozen=True)
class TrainingSources:
    training: Source | None
    """None takes the images of the model that the run starts from."""
    calibration: Source | None
    repulsion: Sequence[Callable[[], Sampler]]
    """Calling one downloads what it needs."""
    unknown: Source | None = None

    def listed(self, known: Collection[str], *, unlabelled: bool) -> Listed:
        """`known` holds the classes of the network that the run starts from."""
        items = Listed([], [])
        source = self.training
        if source:
            found = listed(in_fixed_order(source), known, labelled=not unlabelled, with_examples=True)
            training, examples = apart_from_examples(found)
            if not training:
                raise InputError(f"{source.name} has no images{' of any class' * bool(examples)}. Name others.")
            exact = any(part.exact for part in source.parts)
            items = Listed(training, [], examples, source.name, data_set=source.builtin, exact=exact)
        if self.unknown:
            items = replace(items, examples=[*items.examples, *listed_examples(self.unknown)])
        if self.calibration:
            calibration = listed(in_fixed_order(self.calibration), class_counts(items.training) or known)
            items = replace(items, calibration=calibration, calibration_name=self.calibration.name)
        return items


def listed_examples(source: Source) -> list[Item]:
    """List the images of `--unknown`."""
    return without_doubtful(listed(in_fixed_order(source), labelled=False), source.name)


def in_fixed_order(source: Source) -> Source:
    """Put a label table's images in the order of a folder's, so that the order of its rows can't change the model."""

    def ordered(part: Source) -> Iterator[Item]:
        items = list(part)
        if any(each.is_label_table for each in part.opened):
            items.sort(key=lambda item: (item.path.split(os.sep), item.label or ""))  # noqa: PTH206
        return iter(items)

    return replace(source, items=(item for part in source.parts or [source] for item in ordered(part)))
