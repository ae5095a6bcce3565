"""Images that are files in folders."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from rlle.data.images.formats import SIGNATURE_BYTES, looks_like_image
from rlle.data.items import BrokenItem, EncodedItem, FileItem, Item
from rlle.data.sources.base import UnreadFile
from rlle.data.sources.parse.file_kinds import companions, is_hidden, is_image_name, unread_kind
from rlle.errors import first_line

# Paths stay strings here, to be reported as the user wrote them.
# ruff: noqa: PTH100, PTH110, PTH113, PTH118


@dataclass(frozen=True)
class Folder:
    """A `Tree` on disk."""

    path: str

    @property
    def name(self) -> str:
        return Path(os.path.abspath(self.path)).name

    def subfolders(self) -> dict[str, Self]:
        return {name: type(self)(os.path.join(self.path, name)) for name, is_folder in self._children if is_folder}

    def files(self, suffixes: tuple[str, ...]) -> list[EncodedItem]:
        names = (name for name, is_folder in self._children if not is_folder and name.lower().endswith(suffixes))
        return [FileItem(os.path.join(self.path, name), None) for name in names]

    def entries(self) -> Iterator[Item | UnreadFile]:
        return walk(self.path)

    def images(self) -> Iterator[Item]:
        return (entry for entry in self.entries() if isinstance(entry, Item))

    def paths_within(self, depth: int, suffixes: tuple[str, ...]) -> Iterator[str]:
        for file in self.files(suffixes):
            yield file.path
        if depth:
            for subfolder in self.subfolders().values():
                yield from subfolder.paths_within(depth - 1, suffixes)

    @cached_property
    def _children(self) -> list[tuple[str, bool]]:
        try:
            return _list_folder(self.path or os.curdir)
        except OSError:  # The walk names it.
            return []


def walk(folder: str, label: str | None = None, above: frozenset[Path] = frozenset()) -> Iterator[Item | UnreadFile]:
    """Walk `folder` in order of name, through symbolic links. The first subfolder names the class."""
    real = Path(folder).resolve()
    if real in above:  # A link back to a folder that is being walked.
        return
    try:
        children = _list_folder(folder)
    except OSError as error:
        yield BrokenItem(folder, label, f"this folder can't be listed: {first_line(error)}")
        return
    passed_over = companions([name for name, is_folder in children if not is_folder])
    for name, is_folder in children:
        path = os.path.join(folder, name)
        if name in passed_over:
            continue
        if is_folder:
            yield from walk(path, label or name, above | {real})
        elif entry := file_entry(path, label):
            yield entry
        elif not Path(name).suffix and not os.path.exists(path):  # A dead link may have led to a class folder.
            yield BrokenItem(path, label or name, "it is a link to something that is not there")


def file_entry(path: str, label: str | None) -> Item | UnreadFile | None:
    """Go by the suffix. A file that has none is judged by its first bytes. Return None if it is no picture."""
    if is_image_name(path) or (not Path(path).suffix and looks_like_image(_read_start(path))):
        return FileItem(path, label)
    kind = unread_kind(path, partial(_read_start, path), in_class=label is not None)
    return UnreadFile(path, kind) if kind else None


def _read_start(path: str) -> bytes:
    if not os.path.isfile(path):  # Reading a pipe might never end.
        return b""
    try:
        with Path(path).open("rb") as file:
            return file.read(SIGNATURE_BYTES)
    except OSError:
        return b""


def _list_folder(folder: str) -> list[tuple[str, bool]]:
    """Return each name, and whether it is a folder's."""
    with os.scandir(folder) as entries:
        return sorted((entry.name, _is_folder(entry)) for entry in entries if not is_hidden(entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A loop of links.
        return False
