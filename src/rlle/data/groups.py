"""Which images belong together, as those of one patient, part or video do."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

from rlle.data.items import Item, digest_of
from rlle.data.names import canonical
from rlle.data.sources.parse.columns import header_word
from rlle.errors import InputError, listing
from rlle.runtime.events import log


def named_groups(items: Sequence[Item], rule: str, source: str) -> list[bytes | None]:
    """Return the digest of each image's group, or None where it has none. `rule` is a column or a pattern."""
    names = _names(items, rule)
    if len({name for name in names if name}) < 2:
        raise _refusal(items, rule, f"{'only one group' if any(names) else 'no group'} in {source}")
    strays = [item.path for item, name in zip(items, names, strict=True) if not name]
    if strays:
        log.warning("--groups finds no group for %d images, so each is its own: %s.", len(strays), listing(strays, 3))
    return list(map(_digest, names))


def groups_where_named(items: Sequence[Item], rule: str) -> list[bytes | None]:
    """The same for images that the rule was not written for, so that it may well name none of them."""
    with suppress(InputError):  # The title of a column that these images lack need not be a pattern.
        names = _names(items, rule) if rule else []
        if set(names) - {None, rule}:  # Nor does it name a group where a path happens to hold it.
            return list(map(_digest, names))
    return [None] * len(items)


def require_some_group(items: Sequence[Item], rule: str) -> None:
    """A lesson may be of a single group."""
    if items and not any(_names(items, rule)):
        raise _refusal(items, rule, "no group in the new images")


def _names(items: Sequence[Item], rule: str) -> list[str | None]:
    column = header_word(rule)
    if column in _titles(items):
        return [(item.columns or {}).get(column) for item in items]
    return _matches(items, rule)


def _titles(items: Sequence[Item]) -> set[str]:
    return {title for item in items for title in item.columns or ()}


def _digest(name: str | None) -> bytes | None:
    return digest_of("group", canonical(name)) if name else None


def _refusal(items: Sequence[Item], rule: str, finding: str) -> InputError:
    titles = _titles(items)
    columns = f" Its columns are {listing(sorted(titles))}." if titles else ""
    return InputError(
        f"--groups '{rule}' finds {finding}. Name a column of its table, or a pattern such as "
        rf"'patient(\d+)' for paths like {items[0].path}.{columns}"
    )


def _matches(items: Sequence[Item], rule: str) -> list[str | None]:
    """Search the file's name, and then its whole path. What the brackets capture, or else the match, is the group."""
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise InputError(f"--groups '{rule}' is no column, and no regular expression: {error}.") from error
    paths = (PurePath(item.path) for item in items)
    found = (pattern.search(path.name) or pattern.search(path.as_posix()) for path in paths)
    return [match and ("/".join(filter(None, match.groups())) or match[0]) for match in found]
