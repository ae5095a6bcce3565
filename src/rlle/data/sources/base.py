"""What is asked of a source, what comes back, and the source as the rest of rlle sees it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

from rlle.data.items import Item

Split = Literal["train", "val", "test"]


@dataclass(frozen=True)
class Request:
    """What is asked of a source."""

    split: Split | None = None
    """None takes every image."""
    choice: str | None = None
    """The column or sheet that the user named."""
    shard_splits: Mapping[str, set[str]] = field(default_factory=dict)
    """The values of each split column in all shards together. One shard may hold only one of them."""


@dataclass(frozen=True, slots=True)
class UnreadFile:
    """A file that seems to hold a picture, and can't be read. It has no say in how a folder is laid out."""

    path: str
    kind: str
    """Such as `DICOM`."""


@dataclass(frozen=True, slots=True)
class Listing:
    """What one folder or file gives for a request."""

    entries: Iterable[Item | UnreadFile] = ()
    """They may be found only as they are iterated."""
    splits: Sequence[str] = ()
    """The folders, files or rows that serve as the split."""
    outside_splits: Mapping[str, int] = field(default_factory=dict)
    """How many images belong to no split, by their folder."""
    origins: Sequence[str] = ()
    """Where the labels come from."""
    classes: Sequence[str] = ()
    """The classes that it should have images of."""
    has_choice: bool = False
    """It has the column or sheet that the request names."""
    warnings: Sequence[str] = ()
    is_label_table: bool = False
    """Its images come in the order of a table's rows, which anyone may sort or shuffle."""
    shard: str = ""
    """Its path, if it may be one of many files that have the same warnings."""


@dataclass(frozen=True)
class Source:
    """Images in a stable order. Iterating lists them as it goes, once, and decodes none."""

    name: str
    """As the user wrote it, for messages."""
    items: Iterator[Item]
    builtin: str | None = None
    """The data set's name, if it is one."""
    live: bool = False
    """The items arrive over time."""
    parts: tuple["Source", ...] = ()
    """The sources that this one joins."""
    opened: tuple[Listing, ...] = ()
    """Its listings up to the first image, which say how it was understood. Empty if it was listed elsewhere."""
    exact: bool = False
    """The user vouches for the labels as they are written."""

    def __iter__(self) -> Iterator[Item]:
        return self.items

    def fetched(self) -> "Source":
        """Download data sets now, where progress shows and Ctrl-C cleans up, not on the thread that reads ahead."""
        parts = [list(part) if part.builtin else part for part in self.parts or [self]]
        return replace(self, items=chain(*parts))
