"""The table of images as tensors, which is how a checkpoint stores it. docs/checkpoint.md lists them."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from rlle.checkpoints.names import last_names
from rlle.checkpoints.table import CALIBRATES, AddedBy, ImageTable, LearntBy, Repeat, Role, Row
from rlle.data.items import DIGEST_SIZE

MOST_FEATURE_BYTES = 128 << 20
_BYTES_PER_FEATURE = 2
# Features are scaled so that the largest has this exponent. Float16 then neither overflows nor loses small ones.
_LARGEST_EXPONENT = 14


class StoredTable(ABC):
    """A table as a checkpoint holds it. Scoring never needs the rows, so they are unpacked only on demand."""

    PREFIX: ClassVar[str]
    digests: Tensor
    roles: Tensor
    features: Tensor

    @abstractmethod
    def unpack(self) -> ImageTable: ...

    @abstractmethod
    def fits(self, width: int, calibration_images: int) -> bool:
        """Tell whether the tensors agree with each other, and with the rest of the checkpoint."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def calibration_digests(self) -> list[bytes]:
        """The image of each row of the calibration."""
        return as_digests(self.digests[self.sets_threshold])

    @property
    def sets_threshold(self) -> Tensor:
        return self.having(CALIBRATES)

    def having(self, roles: Sequence[Role]) -> Tensor:
        return torch.isin(self.roles, torch.tensor(roles, dtype=torch.uint8))


class _Text(BaseModel):
    """The columns that are not numbers. The last two are by row, and leave out the rows that have none."""

    labels: list[str]
    paths: list[str] | None = None
    """Only in format 4."""
    repulsion_sources: list[str]
    repeats: dict[int, tuple[Repeat, ...]]
    repels: dict[int, tuple[int, ...]]


@dataclass(frozen=True)
class PackedTable(StoredTable):
    PREFIX: ClassVar[str] = "table."

    digests: Tensor  # uint8 [images, 16]
    groups: Tensor  # uint8 [images, 16]
    roles: Tensor  # uint8 [images]
    labels: Tensor  # int32 [images]: a place in the text's labels, or -1 for none
    added_by: Tensor  # uint8 [images]
    corrected: Tensor  # bool [images]
    learnt_by: Tensor  # uint8 [images]
    has_features: Tensor  # bool [images]
    features: Tensor  # float16 [images that have them, features]
    scale: Tensor  # [1], the power of two that the features are multiplied by
    text: Tensor  # uint8: JSON
    strangeness: Tensor | None  # float32 [images, sections], or NaN; only for a model with a bank
    # Format 4 has none of these.
    checked: Tensor | None  # bool [images]
    labels_only: Tensor | None  # bool [images]
    has_patches: Tensor | None  # bool [images]
    patches: Tensor | None  # float16 [images that have them, patches, channels]

    @property
    def sets_threshold(self) -> Tensor:
        return self.having(CALIBRATES) & ~self._marks(self.labels_only)

    def _marks(self, column: Tensor | None) -> Tensor:
        return torch.zeros_like(self.corrected) if column is None else column

    def fits(self, width: int, calibration_images: int) -> bool:
        count = self.roles.numel()
        columns = (self.roles, self.labels, self.added_by, self.corrected, self.learnt_by, self.has_features)
        marks = map(self._marks, (self.checked, self.labels_only, self.has_patches))
        return (
            all(column.shape == (count,) for column in (*columns, *marks))
            and (0 if self.patches is None else len(self.patches)) == int(self._marks(self.has_patches).sum())
            and self.digests.shape == self.groups.shape == (count, DIGEST_SIZE)
            and self.features.shape == (int(self.has_features.sum()), width)
            and self.scale.shape == (1,)
            and int(self.sets_threshold.sum()) == calibration_images
        )

    def unpack(self) -> ImageTable:
        text = _Text.model_validate(json.loads(self.text.numpy().tobytes()))
        features = iter((self.features.float() * self.scale).numpy())
        digests = as_digests(self.digests)
        groups = as_digests(self.groups)
        roles = self.roles.tolist()
        labels = self.labels.tolist()
        added_by = self.added_by.tolist()
        corrected = self.corrected.tolist()
        learnt_by = self.learnt_by.tolist()
        strangeness = [None] * len(roles) if self.strangeness is None else _rows_of_numbers(self.strangeness)
        checked = self._marks(self.checked).tolist()
        labels_only = self._marks(self.labels_only).tolist()
        has_patches = self._marks(self.has_patches).tolist()
        patches = iter(() if self.patches is None else self.patches.numpy())
        rows = []
        for at, has_features in enumerate(self.has_features.tolist()):
            row = Row(
                digest=digests[at],
                role=Role(roles[at]),
                group=groups[at],
                label=text.labels[labels[at]] if labels[at] >= 0 else None,
                path=text.paths[at] if text.paths else "",
                repeats=text.repeats.get(at, ()),
                repels=tuple(text.repulsion_sources[source] for source in text.repels.get(at, ())),
                added_by=AddedBy(added_by[at]),
                corrected=corrected[at],
                checked=checked[at],
                labels_only=labels_only[at],
                learnt_by=LearntBy(learnt_by[at]),
                features=next(features) if has_features else None,
                is_stored=has_features,
                strangeness=strangeness[at],
                patches=next(patches) if has_patches[at] else None,
            )
            rows.append(row)
        return ImageTable(rows, text.repulsion_sources)


def pack(table: ImageTable, width: int) -> PackedTable:
    """`width` is the number of features of an image."""
    rows = list(table if features_fit(len(table), width) else without_findable_features(table))
    labels = sorted({row.label for row in rows if row.label is not None})
    label_numbers: dict[str | None, int] = {label: number for number, label in enumerate(labels)}
    sources = table.repulsion_sources
    text = {
        "labels": labels,
        "repulsion_sources": last_names(sources),
        "repeats": {at: row.repeats for at, row in enumerate(rows) if row.repeats},
        "repels": {at: list(map(sources.index, row.repels)) for at, row in enumerate(rows) if row.repels},
    }
    features, scale = _halved([row.features for row in rows if row.features is not None], width)
    patches = [row.patches for row in rows if row.patches is not None]
    return PackedTable(
        digests=_as_tensor(row.digest for row in rows).view(-1, DIGEST_SIZE),
        groups=_as_tensor(row.group for row in rows).view(-1, DIGEST_SIZE),
        roles=torch.tensor([row.role for row in rows], dtype=torch.uint8),
        labels=torch.tensor([label_numbers.get(row.label, -1) for row in rows], dtype=torch.int32),
        added_by=torch.tensor([row.added_by for row in rows], dtype=torch.uint8),
        corrected=torch.tensor([row.corrected for row in rows], dtype=torch.bool),
        learnt_by=torch.tensor([row.learnt_by for row in rows], dtype=torch.uint8),
        has_features=torch.tensor([row.features is not None for row in rows], dtype=torch.bool),
        features=features,
        scale=torch.tensor([scale]),
        text=_as_tensor([json.dumps(text, separators=(",", ":")).encode()]),
        strangeness=_stacked([row.strangeness for row in rows]),
        checked=torch.tensor([row.checked for row in rows], dtype=torch.bool),
        labels_only=torch.tensor([row.labels_only for row in rows], dtype=torch.bool),
        has_patches=torch.tensor([row.patches is not None for row in rows]) if patches else None,
        patches=torch.from_numpy(np.stack(patches)) if patches else None,
    )


def features_fit(images: int, width: int) -> bool:
    return images * width * _BYTES_PER_FEATURE <= MOST_FEATURE_BYTES


def is_findable(row: Row) -> bool:
    """Tell the images whose features a large model may leave out, since `teach` can read them again."""
    is_of_a_source = not row.is_a_lesson and row.role not in (Role.UNKNOWN, Role.REPULSION) and not row.repels
    return is_of_a_source and not row.is_stored


def without_findable_features(table: ImageTable) -> ImageTable:
    return table.put(replace(row, features=None) for row in table if is_findable(row))


def as_digests(tensor: Tensor) -> list[bytes]:
    return [row.tobytes() for row in tensor.numpy()]


def _halved(rows: Sequence[np.ndarray], width: int) -> tuple[Tensor, float]:
    """Return float16 [rows, width], and its scale. That is a power of two, so packing again changes no value."""
    if not rows:
        return torch.empty(0, width, dtype=torch.float16), 1.0
    features = torch.from_numpy(np.stack(rows))
    _, exponent = math.frexp(features.abs().max().item())
    scale = math.ldexp(1.0, exponent - _LARGEST_EXPONENT)
    return features.div_(scale).half(), scale


def _stacked(rows: Sequence[np.ndarray | None]) -> Tensor | None:
    first = next((row for row in rows if row is not None), None)
    if first is None:
        return None
    absent = np.full_like(first, np.nan)
    return torch.from_numpy(np.stack([absent if row is None else row for row in rows]))


def _rows_of_numbers(stacked: Tensor) -> list[np.ndarray | None]:
    return [None if np.isnan(row[0]) else row for row in stacked.numpy()]


def _as_tensor(parts: Iterable[bytes]) -> Tensor:
    return torch.tensor(np.frombuffer(b"".join(parts), np.uint8))
