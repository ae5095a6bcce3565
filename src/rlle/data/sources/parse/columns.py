"""A table's columns, whatever file they came from."""

import re
from dataclasses import dataclass
from functools import cached_property

# The names of a label column, best first.
HASH_COLUMN = "rlle_hash"
LABEL_COLUMNS = (
    "label", "class", "class_name", "label_name", "fine_label", "category", "target", "labels", "class_id", "classid",
)  # fmt: skip

_YES = re.compile(r"1([.,]0+)?(e\+0+)?|true|yes", re.IGNORECASE)
_NO = re.compile(r"0([.,]0+)?(e[-+]\d+)?|false|no", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    is_titled: bool = True

    @cached_property
    def word(self) -> str:
        return header_word(self.title)

    @cached_property
    def values(self) -> set[str]:
        return set(self.cells) - {""}

    @property
    def is_numeric(self) -> bool:
        return all(map(_NUMBER.fullmatch, self.values))

    @cached_property
    def flags(self) -> list[bool] | None:
        """The cells as truth values, if they all are."""
        yes = set(filter(_YES.fullmatch, self.values))
        if not all(map(_NO.fullmatch, self.values - yes)):
            return None
        return [cell in yes for cell in self.cells]


def header_word(cell: str) -> str:
    """Spell a column's title one way: `File name` and `file-name` become `file_name`."""
    return re.sub(r"[\s_-]+", "_", cell.casefold()).strip("_#*:")


def only_element(value: object) -> object:
    """A list of labels gives a class only if it has exactly one."""
    if not isinstance(value, list):
        return value
    return value[0] if len(value) == 1 else None
