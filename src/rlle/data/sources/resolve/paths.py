"""From a path or a pattern to its listings: which reader takes which file, and which of many files are the split."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from rlle.data.items import FileItem, Item
from rlle.data.pages import files_named_by_page, pages_of
from rlle.data.sources.base import Listing, Request, UnreadFile
from rlle.data.sources.parse.file_kinds import TABLE_SUFFIXES, TAR_SUFFIXES, companions
from rlle.data.sources.parse.folders import Folder, file_entry, walk
from rlle.data.sources.resolve.archives import archive_listing
from rlle.data.sources.resolve.arrays import npz_listing
from rlle.data.sources.resolve.label_tables import table_listing
from rlle.data.sources.resolve.layouts import may_be_a_class, tree_listing
from rlle.data.sources.resolve.parquet import parquet_listing, shard_splits
from rlle.data.sources.resolve.patterns import LABEL, labels_in
from rlle.data.sources.resolve.splits import kind_of, rest_of, serving, serving_folders
from rlle.errors import EmptySourceError, listing

Reader = Callable[[str, Request], Listing]

# Files that hold many images, by suffix.
READERS: dict[tuple[str, ...], Reader] = {
    (".npz",): npz_listing,
    (".parquet",): parquet_listing,
    (".zip", *TAR_SUFFIXES): archive_listing,
}
_DEEPEST_SHARD = 2
_MOST_FIGURES = 10


@dataclass(frozen=True)
class _Selection:
    """Those of many paths that are the split."""

    paths: list[str]
    splits: list[str]
    request: Request
    """What to ask of each."""


def is_table(path: str) -> bool:
    return path.lower().endswith(TABLE_SUFFIXES) and not Path(path).is_dir()


def path_listings(path: str, request: Request) -> Iterator[Listing]:
    """Yield one listing, or one for each shard of a folder. A shard is opened only when its turn comes."""
    if Path(path).is_dir():
        yield from _folder_listings(path, request)
    elif is_table(path):
        found = table_listing(path, request)
        yield replace(found, entries=_with_members([row for row in found.entries if isinstance(row, Item)]))
    elif reader := _reader(path):
        yield reader(path, request)
    else:
        yield Listing([FileItem(path, None)])


def pattern_listings(matches: list[str], pattern: str, request: Request) -> Iterator[Listing]:
    """List a pattern's matches. The folder that holds an image names its class, unless the pattern has `{label}`."""
    # A table beside the images would name them a second time.
    selection = _of_the_split([path for path in matches if not is_table(path)], pattern, request)
    has_label = LABEL in pattern
    labels = labels_in(selection.paths, pattern) if has_label else [None] * len(selection.paths)
    yield Listing(splits=selection.splits, origins=["the names"] if has_label else [])
    passed_over = companions(selection.paths)
    for path, label in zip(selection.paths, labels, strict=True):
        name = Path(path).name
        if Path(path).is_dir():
            if not label and name in selection.splits:
                yield from _folder_listings(path, selection.request)
            else:
                is_class = request.split is not None and may_be_a_class(name)
                yield Listing(walk(path, label or name), classes=[label or name] if is_class else [])
        elif reader := _reader(path):
            found = reader(path, selection.request)
            yield replace(found, entries=_labelled(found.entries, label), classes=()) if label else found
        elif path not in passed_over and (entry := file_entry(path, label or Path(path).parent.name or None)):
            yield Listing([entry])


def _reader(path: str) -> Reader | None:
    return next((reader for suffixes, reader in READERS.items() if path.lower().endswith(suffixes)), None)


def _labelled(entries: Iterable[Item | UnreadFile], label: str) -> Iterator[Item | UnreadFile]:
    return (replace(entry, label=label) if isinstance(entry, Item) else entry for entry in entries)


def _folder_listings(path: str, request: Request) -> Iterator[Listing]:
    """A folder without images stands for the shards in it. So does a Hugging Face repository, with its few figures."""
    folder = Folder(path)
    figures = list(islice(folder.images(), _MOST_FIGURES))
    shards = list(folder.paths_within(_DEEPEST_SHARD, tuple(chain(*READERS)))) if len(figures) < _MOST_FIGURES else []
    if figures:
        shards = [shard for shard in shards if shard.endswith(".parquet") and kind_of(Path(shard).name)]
    if not shards:
        yield tree_listing([folder], request)
        return
    selection = _of_the_split(shards, path, request)
    _check_one_set(selection.paths, path)
    shown = listing((figure.path for figure in figures), 3)
    warnings = [f"{path} stands for its Parquet shards, so these images are not read: {shown}."] if figures else []
    yield Listing(splits=selection.splits, warnings=warnings)
    for shard in selection.paths:
        yield from path_listings(shard, selection.request)


def _check_one_set(shards: list[str], folder: str) -> None:
    """Shards are one set if they are of one format, and their folders differ in nothing but the split."""
    examples = {}
    for shard in map(Path, shards):
        examples[rest_of(os.path.relpath(shard.parent, folder)), _reader(shard.name)] = shard
    if len(examples) > 1:
        choices = listing(f"'{shard.with_name('*' + shard.suffix)}'" for shard in examples.values())
        raise EmptySourceError(f"{folder} holds several sets of images. Name one: {choices}.")


def _of_the_split(paths: Sequence[str], source: str, request: Request) -> _Selection:
    """Go by the first level of folders that are splits, by the names of the shards, or else by a column of theirs."""
    if request.split is None:
        return _Selection(list(paths), [], request)
    folders = {path: Path(path).parts if Path(path).is_dir() else Path(path).parts[:-1] for path in paths}
    for depth in range(max(map(len, folders.values()), default=0)):
        names = {path: parts[depth] for path, parts in folders.items() if depth < len(parts)}
        if chosen := serving_folders(set(names.values()), request.split, source):
            return _Selection([path for path, name in names.items() if name in chosen], chosen, request)
    if chosen := serving((Path(path).name for path in paths if _reader(path)), request.split):
        return _Selection([path for path in paths if Path(path).name in chosen], chosen, request)
    shards = [path for path in paths if _reader(path) is parquet_listing]
    if len(shards) > 1:
        request = replace(request, shard_splits=shard_splits(shards))
    return _Selection(list(paths), [], request)


def _with_members(rows: list[Item]) -> Iterator[Item]:
    """Let a table name an image inside another file as rlle's own rows do: `photos.zip#cats/1.jpg` or `scan.tif#1`."""
    paged = files_named_by_page(rows)
    members: dict[str, Item] = {page.path: page for file in paged for page in pages_of(FileItem(file, None))}
    opened = set()
    for row in rows:
        found = _holder(row.path)
        if found and found not in opened:
            opened.add(found)
            members |= {member.path: member for member in _members(*found, paged)}
        member = members.get(row.path)
        yield replace(member, label=row.label, columns=row.columns) if member else row


def _members(holder: str, reader: Reader, paged: set[str]) -> Iterator[Item]:
    for entry in reader(holder, Request()).entries:
        if isinstance(entry, Item):
            yield from pages_of(entry) if entry.path in paged else [entry]


def _holder(path: str) -> tuple[str, Reader] | None:
    """Return the file before a `#` that holds many images, with its reader."""
    for mark in re.finditer("#", path):
        holder = path[: mark.start()]
        if (reader := _reader(holder)) and Path(holder).is_file():
            return holder, reader
    return None
