"""Which of a table's columns hold the labels."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rlle.data.sources.parse.columns import HASH_COLUMN, LABEL_COLUMNS, Column, header_word
from rlle.errors import InputError, listing

MOST_ROWS = 2 / 3


@dataclass(frozen=True)
class Labels:
    cells: Sequence[str] = ()
    """Empty if the table has no labels."""
    origin: str = ""
    title: str = ""
    """Of their column, if they are in one."""
    is_guess: bool = False
    """No header calls that column the labels."""
    warnings: Sequence[str] = ()

    def of_row(self, row: int) -> str | None:
        return (self.cells[row] or None) if self.cells else None


def find_labels(columns: Sequence[Column], guesses: Sequence[Column], choice: str | None, source: str) -> Labels:
    """Take the user's choice, a column that is called so, one-hot columns, or else the only one of `guesses`."""
    if choice:
        chosen = column_named(columns, [header_word(choice)])
        if chosen is None:
            titles = listing(column.title for column in columns)
            raise InputError(f"{source} has no column {choice}, only {titles or 'paths'}.")
        return _from_column(chosen)
    named = column_named(columns, LABEL_COLUMNS)
    one_hot = one_hot_columns(columns)
    # One of the one-hot classes may be called `target`.
    if named and (named.word == "label" or named not in one_hot):
        return _from_column(named)
    guesses = [column for column in guesses if column.word != HASH_COLUMN]
    worded = [column for column in guesses if not column.is_numeric]
    if one_hot:
        return _from_one_hot(one_hot, worded, source)
    if len(worded) == 1 and not worded[0].is_titled:  # The others are boxes or sizes.
        guesses = worded
    if len(guesses) > 1:
        warning = (
            f"{source} is read without labels: they could be in {listing(column.title for column in guesses)}. "
            f"Choose one, as in '{source}#{(worded or guesses)[0].title}', or give it the header `label`."
        )
        return Labels(warnings=[warning])
    return _guessed(guesses[0], source) if guesses else Labels()


def column_named(columns: Sequence[Column], words: Sequence[str]) -> Column | None:
    """Return the column of the first of `words` that has one."""
    return next((column for word in words for column in columns if column.word == word), None)


def one_hot_columns(columns: Sequence[Column]) -> list[Column]:
    """Return the columns of truth values, if most rows mark exactly one of them."""
    flagged = [column for column in columns if column.is_titled and column.flags]
    marks = [sum(row) for row in zip(*(column.flags or () for column in flagged), strict=True)]
    filled = sum(bool(column.values) for column in flagged)
    return flagged if filled > 1 and marks.count(1) > MOST_ROWS * len(marks) else []


def _from_column(column: Column) -> Labels:
    return Labels(column.cells, f"the column {column.title}", column.title)


def _from_one_hot(columns: Sequence[Column], worded: Sequence[Column], source: str) -> Labels:
    warnings = []
    rivals = [column for column in worded if column not in columns and len(column.values) <= len(column.cells) / 2]
    if rivals:
        warnings.append(
            f"The labels of {source} are taken from its one-hot columns {listing(each.title for each in columns)}. "
            f"To take another column, write '{source}#{rivals[0].title}'."
        )
    cells = []
    several: Counter[str] = Counter()
    for flags in zip(*(column.flags or () for column in columns), strict=True):
        marked = [column.title for column, flag in zip(columns, flags, strict=True) if flag]
        cells.append(marked[0] if len(marked) == 1 else "")
        if len(marked) > 1:
            several[" + ".join(marked)] += 1
    if several:
        shown = listing((f"{titles} ({count:,})" for titles, count in several.most_common()), 3)
        warnings.append(f"An image has one class, so these rows of {source} get none: {shown}.")
    return Labels(cells, "one-hot columns", warnings=warnings)


def _guessed(column: Column, source: str) -> Labels:
    """Sizes, scores and serial numbers are no classes."""
    warnings = []
    are_small_integers = all(re.fullmatch(r"-?\d\d?(\.0)?", value) for value in column.values)
    if column.is_titled and column.is_numeric and not are_small_integers:
        is_measure = len(column.values) > len(column.cells) / 2
        warnings.append(
            f"The column {column.title} of {source} looks like measurements, {'so is not' if is_measure else 'but is'} "
            f"taken for classes. To confirm that it holds classes, write '{source}#{column.title}'."
        )
        if is_measure:
            return Labels(warnings=warnings)
    origin = f"the column {column.title}" if column.is_titled else column.title
    return Labels(column.cells, origin, column.title, is_guess=True, warnings=warnings)
