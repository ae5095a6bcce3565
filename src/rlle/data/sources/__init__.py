"""Turn what the user wrote for SRC into images."""

import os
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from rlle.config import PathLike
from rlle.data.items import FileItem, Item
from rlle.data.sources.base import Source, Split, is_image_name
from rlle.data.sources.folders import folder_items, glob_matches, path_items, split_folder, stdin_items
from rlle.data.sources.named import DATA_SETS
from rlle.errors import InputError, did_you_mean
from rlle.runtime.events import log

__all__ = ["Source", "builtin_name", "open_source"]


def builtin_name(text: str, names: Collection[str]) -> str | None:
    """Return `text` as a built-in `name[:argument]`, or None if it means a path."""
    if text.startswith("builtin:"):
        forced = text.removeprefix("builtin:")
        return forced if forced.partition(":")[0] in names else None
    if text.partition(":")[0] not in names:
        return None
    if os.path.lexists(text):
        log.info("Using the path %s. For the built-in source of that name, write builtin:%s.", text, text)
        return None
    return text


def open_source(source: PathLike, split: Split | None = None, *, other_names: Collection[str] = ()) -> Source:
    """Find a source, and check that it holds an image. Downloads wait until it is listed.

    Where the source has splits and names none, `split` picks one; None takes them all. `other_names` are
    the caller's own built-in names, offered when the source is not found.
    """
    text = os.fspath(source)
    if text == "-":
        return Source("standard input", stdin_items, live=True)
    if name := builtin_name(text, DATA_SETS):
        return _data_set(name, split)
    if Path(text).exists() and text:
        found = _path(text, split)
    elif matches := glob_matches(text):
        found = Source(text, lambda: chain.from_iterable(map(_matched_items, matches)))
    else:
        raise _not_found(text, [*DATA_SETS, *other_names])
    if next(iter(found), None) is None:
        raise InputError(f"No images in {found.name}. Name a source that holds JPEG, PNG or other image files.")
    return found


def _data_set(text: str, split: Split | None) -> Source:
    name, colon, asked = text.partition(":")
    if colon and asked not in ("train", "test"):
        raise InputError(f"{name} has no split '{asked}'. Write {name}:train or {name}:test.")
    wanted = asked or split
    chosen: Split | None = None if wanted is None else "train" if wanted == "train" else "test"
    return Source(text, lambda: DATA_SETS[name](chosen), builtin=True)


def _path(text: str, split: Split | None) -> Source:
    if not Path(text).is_dir():
        return Source(text, lambda: iter([FileItem(text, None)]))
    if split and (part := split_folder(text, split)):
        log.info("%s holds splits: using %s.", text, part)
        text = part
    return Source(text, lambda: folder_items(text))


def _matched_items(path: str) -> Iterator[Item]:
    return path_items(path) if Path(path).is_dir() or is_image_name(path) else iter(())


def _not_found(text: str, names: list[str]) -> InputError:
    if any(character in text for character in "*?["):
        return InputError(f"No file matches {text}. Check the pattern.")
    parent = Path(text).parent
    siblings = [str(child) for child in parent.iterdir()] if os.access(parent, os.R_OK) and parent.is_dir() else []
    hint = did_you_mean(text.removeprefix("builtin:"), [*names, *siblings[:1000]], 1)
    return InputError(f"'{text}' is no file, folder or built-in source.{hint or ' Check the path.'}")
