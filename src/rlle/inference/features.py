"""Tables with a row for each image. A large one is a memory-mapped, nameless file under $TMPDIR."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlle.data.reading import Images, Outcome
from rlle.runtime.ranks import ranks
from rlle.runtime.temporary import temporary_array

MOST_BYTES_IN_MEMORY = 64 << 20
ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Features(Images):
    """Images, with what a backbone makes of them, on the CPU."""

    values: Tensor  # float32 [images, features]
    strangeness: Tensor | None = None  # float32 [images, sections], from a `PatchTap` with a bank
    patches: Tensor | None = None  # float16 [images, rows, columns, channels], from one without

    def where(self, keep: Sequence[bool] | np.ndarray) -> Self:
        return self.at(np.flatnonzero(keep).tolist())

    def at(self, rows: Sequence[int]) -> Self:
        """Return these rows, in this order."""
        items = [self.items[row] for row in rows]
        digests = [self.digests[row] for row in rows]
        tables = {name: rows_of(table, rows) for name, table in self._tables.items()}
        return replace(self, items=items, digests=digests, **tables)

    def __add__(self, other: "Features") -> "Features":
        shared = self._tables.keys() & other._tables.keys()
        tables = {name: joined_tables([self._tables[name], other._tables[name]]) for name in shared}
        return Features([*self.items, *other.items], [*self.digests, *other.digests], **tables)

    @property
    def _tables(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


class Tables:
    """Named tables that are filled by the images' content, so that copies of an image get their rows at once.

    Args:
        outcomes: For each row, the digest of its image, or why it has none.
        like: For each table, a tensor of its type whose rows have its shape.
    """

    def __init__(self, outcomes: Sequence[Outcome], like: Mapping[str, Tensor]) -> None:
        self.by_name = {
            name: new_table(len(outcomes), *each.shape[1:], dtype=each.dtype) for name, each in like.items()
        }
        self._arrays = {name: table.numpy() for name, table in self.by_name.items()}
        self._rows: dict[bytes, list[int]] = {}
        for row, outcome in enumerate(outcomes):
            if isinstance(outcome, bytes):
                self._rows.setdefault(outcome, []).append(row)
        self._missing = {name: set(self._rows) for name in like}

    @property
    def missing(self) -> dict[bytes, int]:
        """The first row of each image that some table lacks, in order."""
        lacking = set().union(*self._missing.values())
        return {digest: rows[0] for digest, rows in self._rows.items() if digest in lacking}

    def missing_from(self, name: str) -> Collection[bytes]:
        return self._missing[name]

    def fill(self, name: str, digest: bytes, values: np.ndarray) -> None:
        self._arrays[name][self._rows[digest]] = values
        self._missing[name].remove(digest)


def new_table(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    if dtype.itemsize * math.prod(shape) <= MOST_BYTES_IN_MEMORY:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(temporary_array(shape, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype))


def rows_of(table: Tensor, rows: Sequence[int]) -> Tensor:
    if len(rows) == len(table) and all(row == position for position, row in enumerate(rows)):
        return table
    selected = new_table(len(rows), *table.shape[1:], dtype=table.dtype)
    return torch.index_select(table, 0, torch.tensor(rows, dtype=torch.long), out=selected)


def joined_tables(tables: Sequence[Tensor]) -> Tensor:
    first = tables[0]
    return torch.cat(list(tables), out=new_table(sum(map(len, tables)), *first.shape[1:], dtype=first.dtype))


def from_all_ranks(table: Tensor, count: int) -> Tensor:
    """Put the ranks' shares of `count` rows back in the order of the images."""
    everyone = ranks()
    if everyone.count == 1:
        return table
    whole = new_table(count, *table.shape[1:], dtype=table.dtype)
    for start in range(0, -(count // -everyone.count), ROWS_AT_ONCE):
        for index, part in enumerate(everyone.gather(table[start : start + ROWS_AT_ONCE].numpy())):
            whole.numpy()[index :: everyone.count][start : start + ROWS_AT_ONCE] = part
    return whole
