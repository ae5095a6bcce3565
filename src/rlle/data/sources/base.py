"""What every kind of source has in common."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from rlle.data.decoding import IMAGE_SUFFIXES
from rlle.data.items import Item

Split = Literal["train", "val", "test"]


@dataclass(frozen=True)
class Source:
    """Images in a stable order. Iterating lists them as it goes, and decodes none."""

    name: str
    """As the user wrote it, for messages."""
    items: Callable[[], Iterator[Item]]
    builtin: bool = False
    live: bool = False
    """The items arrive over time, and can be listed only once."""

    def __iter__(self) -> Iterator[Item]:
        return self.items()


def is_hidden(name: str) -> bool:
    """Tell the files and folders that operating systems and tools leave among people's images."""
    return (name.startswith(".") and name not in (".", "..")) or name in ("__MACOSX", "@eaDir")


def is_image_name(name: str) -> bool:
    return PurePath(name).suffix.lower() in IMAGE_SUFFIXES
