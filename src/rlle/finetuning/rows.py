"""Between rows of the table of images, and the tensors that training takes."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rlle.checkpoints.table import AddedBy, Role, Row
from rlle.data.names import canonical
from rlle.data.reading import Images
from rlle.inference.features import Features, new_table


def rows_for(images: Images, role: Role, added_by: AddedBy = AddedBy.FINETUNE) -> Iterator[Row]:
    """Yield a row for each image as it was read. Each is its own group so far."""
    values = images.values.numpy() if isinstance(images, Features) else None
    strangeness = images.strangeness if isinstance(images, Features) else None
    for at, (digest, item) in enumerate(zip(images.digests, images.items, strict=True)):
        yield Row(
            digest=digest,
            role=role,
            group=digest,
            label=None if item.label is None else canonical(item.label),
            path=item.path,
            added_by=added_by,
            features=None if values is None else values[at],
            strangeness=None if strangeness is None else strangeness[at].numpy(),
            item=item,
        )


def features_of(rows: Sequence[Row], width: int) -> Tensor:
    """Return [rows, width]. Every row must have its features."""
    table = new_table(len(rows), width)
    values = table.numpy()
    for at, row in enumerate(rows):
        assert row.features is not None
        values[at] = row.features
    return table


def strangeness_of_rows(rows: Sequence[Row]) -> Tensor | None:
    """Return [rows, sections]; None unless every row has its strangeness, as those of a `local` model do."""
    measured = [row.strangeness for row in rows if row.strangeness is not None]
    return torch.from_numpy(np.stack(measured)) if measured and len(measured) == len(rows) else None


def as_features(rows: Sequence[Row], width: int) -> Features:
    return Features([row.as_item() for row in rows], [row.digest for row in rows], features_of(rows, width))


def labels_of(rows: Sequence[Row], classes: Sequence[str]) -> Tensor | None:
    """Return each row's class number, [rows]; None unless every row has a label."""
    numbers = {canonical(name): number for number, name in enumerate(classes)}
    labels = [numbers[row.label] for row in rows if row.label is not None]
    return torch.tensor(labels) if labels and len(labels) == len(rows) else None


def group_numbers(rows: Sequence[Row]) -> Tensor:
    """Number the rows' groups in the order in which they first come, [rows]."""
    numbers: dict[bytes, int] = {}
    return torch.tensor([numbers.setdefault(row.group, len(numbers)) for row in rows])


def strata_of(rows: Sequence[Row], classes: Sequence[str]) -> list[int]:
    """Return what a split spreads evenly: the class numbers, or else one number for all."""
    labels = labels_of(rows, classes)
    return [0] * len(rows) if labels is None else labels.tolist()
