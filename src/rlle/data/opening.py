"""Turn what the user wrote for SRC into images."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from rlle.data.addresses import EXACT, SPLITS, parse_address
from rlle.data.datasets import DATA_SETS, open_data_set
from rlle.data.items import Item
from rlle.data.pages import without_page
from rlle.data.sources.base import Listing, Request, Source, Split
from rlle.data.sources.parse.stdin import stdin_items
from rlle.data.sources.report import reported
from rlle.data.sources.resolve.paths import is_table, path_listings, pattern_listings
from rlle.data.sources.resolve.patterns import glob_matches
from rlle.errors import EmptySourceError, InputError, did_you_mean, listing
from rlle.runtime.events import log
from rlle.runtime.ranks import ranks
from rlle.settings.fields import PathLike

# Paths stay strings here, to be reported as the user wrote them.
# ruff: noqa: PTH100, PTH110


def builtin_name(text: str, names: Collection[str]) -> str | None:
    """Return `text` as a built-in `name[:argument]`, or None if it means a path."""
    if text.startswith("builtin:"):
        forced = text.removeprefix("builtin:")
        return forced if forced.partition(":")[0] in names else None
    name = text.partition(":")[0]
    if name not in names:
        return None
    if os.path.lexists(text) or (os.path.lexists(name) and text.removeprefix(f"{name}:") in SPLITS):
        log.info("Using the path %s. For the built-in source of that name, write builtin:%s.", text, text)
        return None
    return text


def open_source(source: PathLike, split: Split | None = None, *, other_names: Collection[str] = ()) -> Source:
    """Find a source, and check that it holds an image. Downloads wait until it is listed.

    Where the source has splits and names none, `split` picks one; None takes them all. `other_names` are
    the caller's own built-in names, offered when the source is not found.
    """
    name = _as_text(source)
    address = parse_address(name)
    exact = address.exact
    text = name.removesuffix(EXACT) if exact else name
    if text == "-":
        return replace(_standard_input(), exact=exact)
    if data_set := builtin_name(text, DATA_SETS):
        found = open_data_set(data_set, split)
        builtin = data_set.partition(":")[0]
        return Source(data_set, reported([found], data_set), builtin=builtin, opened=(found,), exact=exact)

    path = address.path
    request = Request(address.split or split, address.choice)
    if os.path.exists(path):
        listings = path_listings(path, request)
    elif matches := glob_matches(path):
        listings = pattern_listings(matches, path, request)
    else:
        raise _not_found(text, [*DATA_SETS, *other_names])
    opened = tuple(_up_to_first_entry(listings))
    items = reported(chain(opened, listings), text)
    first = next(items, None)
    if first is None:
        raise EmptySourceError(f"No images in {text}. Name a source that holds JPEG, PNG or other image files.")
    # It would give all its images, training images included.
    if address.split and not any(each.splits for each in opened):
        raise InputError(f"{path} is not split into train and test. Name it without ':{address.split}'.")
    if address.choice and not any(each.has_choice for each in opened):
        raise InputError(f"{path} has no table with a column {address.choice}. Name it without '#{address.choice}'.")
    return Source(name, chain([first], items), opened=opened, exact=exact)


def _up_to_first_entry(listings: Iterator[Listing]) -> Iterator[Listing]:
    """Later shards stay closed until their turn comes."""
    for each in listings:
        entries = iter(each.entries)
        first = list(islice(entries, 1))
        yield replace(each, entries=chain(first, entries))
        if first:
            return


def open_sources(sources: Sequence[PathLike], split: Split | None = None) -> Source:
    """Join several sources. A shell's `photos/*` may name notes and empty folders too, so one with images is enough."""
    opened, empty = [], []
    for source in sources:
        try:
            opened.append(open_source(source, split))
        except EmptySourceError as error:
            empty.append((source, error))
    if not opened:
        raise empty[0][1] if empty else InputError("No source given. Name a folder or a file of images.")
    if empty:
        log.warning("No images in %s.", listing(str(source) for source, _ in empty))
    if split is None and len(opened) > 1:
        opened = _without_repeated_rows(opened)
    builtins = {each.builtin for each in opened}
    return Source(
        listing((each.name for each in opened), 3),
        chain(*opened),
        builtin=builtins.pop() if len(builtins) == 1 else None,
        live=any(each.live for each in opened),
        parts=tuple(opened),
    )


def _standard_input() -> Source:
    if ranks().count > 1:
        raise InputError("Under torchrun the ranks can't share standard input. Put the paths in a .txt file.")
    if sys.stdin.isatty():
        log.info("Reading image paths from the keyboard, one per line. End with Ctrl-D.")
    found = Listing(stdin_items())
    return Source("standard input", reported([found], "standard input"), live=True, opened=(found,))


def _as_text(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A source is a path or a name, and this is of type {type(source).__name__}. "
            "To score images in memory, or a list of them, use rlle.Scorer."
        )
    return os.fsdecode(source)


def _without_repeated_rows(sources: list[Source]) -> list[Source]:
    """A shell's `photos/*` names the images, and their label table names them again."""
    tables = {each.name for each in sources if is_table(each.name) and os.path.exists(each.name)}
    # Not `realpath`: a link is an image of its own.
    taken = {os.path.abspath(each.name) for each in sources if each.name not in tables}

    def new_rows(rows: Iterable[Item]) -> Iterator[Item]:
        own = set()
        for row in rows:
            own.add(path := os.path.abspath(without_page(row.path)))
            holders = map(str, Path(path).parents) if os.path.exists(path) else [path.rpartition("#")[0]]
            if taken.isdisjoint([path, *holders]):
                yield row
        taken.update(own)

    return [replace(each, items=new_rows(each)) if each.name in tables else each for each in sources]


def _not_found(text: str, names: list[str]) -> InputError:
    if any(character in text for character in "*?[{"):
        return InputError(f"No file matches {text}. Check the pattern.")
    with suppress(OSError, ValueError):
        names = [*names, *map(str, islice(Path(text).parent.iterdir(), 1000))]
    # Compare last parts only: a long common folder would make every sibling look close.
    by_name = {Path(name).name: name for name in names}
    hint = did_you_mean(Path(text.removeprefix("builtin:")).name, by_name, 1)
    return InputError(f"'{text}' is no file, folder or built-in source.{hint or ' Check the path.'}")


def named_sources(ood: Mapping[str, PathLike] | Sequence[PathLike] | PathLike) -> dict[str, PathLike]:
    """Name each of `[NAME=]SRC`."""
    if isinstance(ood, Mapping):
        return dict(ood)
    named: dict[str, PathLike] = {}
    for entry in ood if isinstance(ood, Iterable) and not isinstance(ood, str) else [ood]:
        text = _as_text(entry)
        name, equals, source = text.partition("=")
        if not equals or not name or os.sep in name or os.path.lexists(text):
            name, source = _default_name(text), text
        if name in named:
            raise InputError(f"Two OOD sets are called '{name}'. Name them apart: --ood NAME={source}.")
        named[name] = os.path.expanduser(source)  # noqa: PTH111
    return named


def _default_name(text: str) -> str:
    """Return a folder's name or a file's stem. For a glob, it is the last folder before any wildcard."""
    if text == "-":
        return "stdin"
    path = Path(text.removeprefix("builtin:").removesuffix(EXACT))
    while not path.exists() and re.search(r"[*?\[{]", str(path)):
        path = path.parent
    if path.is_dir():
        return path.name if path.name not in ("", "..") else path.resolve().name
    return path.stem.removesuffix(".tar")
