"""The groups of the test images, which the intervals count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from rlle.core.intervals import Groups
from rlle.data.groups import groups_where_named
from rlle.data.items import Item
from rlle.inference.scorer import ScoredImages


@dataclass(frozen=True)
class GroupedImages(ScoredImages):
    groups: Groups = None

    @classmethod
    def of(cls, images: ScoredImages, rule: str) -> Self:
        return cls(**vars(images), groups=groups_by_rule(images.items, rule))

    @property
    def group_count(self) -> int | None:
        return None if self.groups is None else len(self.groups.unique())


def groups_by_rule(items: Sequence[Item], rule: str) -> Groups:
    """Number the groups that the model's `--groups` names. An image for which it names none is its own."""
    numbers: dict[bytes | int, int] = {}
    names = groups_where_named(items, rule)
    groups = [numbers.setdefault(name or row, len(numbers)) for row, name in enumerate(names)]
    return torch.tensor(groups) if len(numbers) < len(items) else None
