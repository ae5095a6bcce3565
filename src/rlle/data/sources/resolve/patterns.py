"""Globs, with braces as in `shard-{000..099}.tar`, and with `{label}` for the part of a name that is the class."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import translate
from pathlib import Path

import bracex

from rlle.data.sources.parse.file_kinds import is_hidden
from rlle.errors import InputError

# Paths stay strings here, to be reported as the user wrote them.
# ruff: noqa: PTH112, PTH118, PTH207

LABEL = "{label}"
_MOST_SAMPLED = 2000
_MOST_SPELLINGS = 100_000


def glob_matches(pattern: str) -> list[str]:
    """Return the paths that match, such that no image comes both by itself and with its folder."""
    if pattern.count(LABEL) > 1:
        raise InputError(f"{pattern} has {LABEL} twice. Write * for one of them.")
    pattern = pattern.replace(LABEL, "?*")
    if found := _matches(pattern):
        return found
    each = {spelling: _matches(spelling) for spelling in _spelt_out(pattern)}
    gaps = [spelling for spelling, paths in each.items() if not paths and spelling == glob.escape(spelling)]
    if gaps and any(each.values()):
        raise InputError(f"{gaps[0]} is missing from {pattern}. Fetch it, or change the pattern.")
    return sorted({path for paths in each.values() for path in paths})


def _spelt_out(pattern: str) -> list[str]:
    """Expand braces as a shell does: `shard-{0..1}.tar` is two names."""
    try:
        return bracex.expand(pattern, keep_escapes=True, limit=_MOST_SPELLINGS)
    except bracex.ExpansionLimitException as error:
        raise InputError(f"{pattern} stands for over {_MOST_SPELLINGS:,} names. Write * instead.") from error


def _matches(pattern: str) -> list[str]:
    matches = {path.rstrip(os.sep) or os.sep for path in glob.glob(pattern, recursive=True)}
    shown = {path for path in matches if not any(map(is_hidden, set(Path(path).parts) - set(Path(pattern).parts)))}
    if "**" in pattern and (files := [path for path in shown if not os.path.isdir(path)]):
        return sorted(files)  # The folders' contents matched too.
    return sorted(shown)


def labels_in(paths: Sequence[str], pattern: str) -> list[str | None]:
    """Return what `{label}` stands for in each path: as much of one name as it can, but never half of a number."""
    expressions = [_expression(spelling) for spelling in _spelt_out(pattern)]
    labels = []
    for path in paths:
        matches = (expression.fullmatch(Path(path).as_posix()) for expression in expressions)
        labels.append(next((match[1] for match in matches if match), None))
    return labels


def _expression(pattern: str) -> re.Pattern[str]:
    # fnmatch's own `*` crosses folders, and gives nothing back to a group.
    special = {LABEL: r"([^/]+)(?!(?<=\d)\d)", "**/": "(?:.*/)?", "**": ".*", "*": "[^/]*?"}
    pieces = re.split(r"(\{label\}|\*\*/?|\*)", Path(pattern).as_posix())
    return re.compile("".join(special.get(piece) or translate(piece)[: -len(r"\Z")] for piece in pieces), re.IGNORECASE)


def suggested_pattern(paths: Sequence[str]) -> str | None:
    """Return a pattern that takes classes from names such as `crazing_1.jpg` or `7_cat.png`, if there are such."""
    folders = {os.path.dirname(path) for path in paths}  # noqa: PTH120
    if len(folders) != 1:
        return None
    folder = folders.pop()
    paths = paths[:: len(paths) // _MOST_SAMPLED + 1]
    suffixes = {Path(path).suffix for path in paths}
    ending = suffixes.pop() if len(suffixes) == 1 else ".*"
    forms = [form for mark in "_-. " for form in (f"{LABEL}{mark}*", f"*{mark}{LABEL}")]
    for form in (*forms, f"{LABEL}[0-9]*"):
        pattern = os.path.join(glob.escape(folder), form + ending)
        counts = Counter(labels_in(paths, pattern))
        if None not in counts and 2 <= len(counts) <= len(paths) / 2 and not all(map(str.isdecimal, map(str, counts))):
            return pattern
    return None
