"""What every kind of source has in common."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from rlle.data.decoding import IMAGE_SUFFIXES
from rlle.data.items import Item

Split = Literal["train", "val", "test"]

# The names of a label column, best first.
LABEL_COLUMNS = ("label", "class", "class_name", "label_name", "fine_label", "category", "target", "labels")

_VAL, _TEST = ("val", "valid", "validation"), ("test", "testing")
_SPLIT_NAMES = {"train": ("train", "training"), "val": _VAL + _TEST, "test": _TEST + _VAL}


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

    def __iter__(self) -> Iterator[Item]:
        return self.items


def split_named(names: Iterable[str], split: Split) -> str | None:
    """Return the name that serves as `split`, provided that `names` has train as well as val or test."""
    present = {name.lower(): name for name in sorted(names)}
    found = {role: [present[name] for name in usual if name in present] for role, usual in _SPLIT_NAMES.items()}
    return found[split][0] if all(found.values()) else None


def is_hidden(name: str) -> bool:
    """Tell the files and folders that operating systems and tools leave among people's images."""
    return (name.startswith(".") and name not in (".", "..")) or name in ("__MACOSX", "@eaDir")


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES
