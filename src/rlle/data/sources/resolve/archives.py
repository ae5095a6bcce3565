"""An archive as a tree of folders, whose images may have side files."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from rlle.data.images.formats import SIGNATURE_BYTES
from rlle.data.items import EncodedItem, Item
from rlle.data.sources.base import Listing, Request, UnreadFile
from rlle.data.sources.parse.archives import in_order_of_name, read_archive
from rlle.data.sources.parse.file_kinds import companions, is_image_name, unread_kind
from rlle.data.sources.resolve.layouts import tree_listing
from rlle.data.sources.resolve.webdataset import label_samples
from rlle.errors import UnreadableImageError, listing

# Each file by the parts of its path below a folder.
_Nested = list[tuple[list[str], EncodedItem]]


@dataclass(frozen=True, eq=False)
class _ArchiveFolder:
    """A `Tree` in an archive. Its images have the labels of their side files."""

    name: str
    members: _Nested

    def subfolders(self) -> dict[str, "_ArchiveFolder"]:
        folders: dict[str, _Nested] = defaultdict(list)
        for (first, *rest), item in self.members:
            if rest:
                folders[first].append((rest, item))
        return {name: _ArchiveFolder(name, members) for name, members in folders.items()}

    def files(self, suffixes: tuple[str, ...]) -> list[EncodedItem]:
        return [item for parts, item in self.members if len(parts) == 1 and parts[0].lower().endswith(suffixes)]

    def entries(self) -> Iterator[Item | UnreadFile]:
        yield from self.images()
        yield from self.unread_files()

    def images(self) -> Iterator[Item]:
        """A folder is the class of its images without a side file, unless most of the others say otherwise."""
        images = [(parts[0] if parts[1:] else None, item) for parts, item in self.members if is_image_name(parts[-1])]
        votes: Counter[str | None] = Counter()
        for folder, item in images:
            votes[folder] += 1 if item.label in (None, folder) else -1
        for folder, item in images:
            yield item if item.label or votes[folder] < 0 else replace(item, label=folder)

    def unread_files(self) -> Iterator[UnreadFile]:
        passed_over = companions([item.path for _, item in self.members])
        for parts, item in self.members:
            if not is_image_name(parts[-1]) and item.path not in passed_over:
                kind = unread_kind(parts[-1], partial(_read_start, item), in_class=len(parts) > 1)
                if kind:
                    yield UnreadFile(item.path, kind)


def archive_listing(path: str, request: Request) -> Listing:
    """List the images. Their classes come from WebDataset's side files, or else as in a folder."""
    contents = read_archive(path)
    samples = label_samples(contents.members)
    members = [(name.split("/"), item) for name, item in in_order_of_name(samples.members)]
    top = _ArchiveFolder(Path(path).name.partition(".")[0], members)
    trees = [top]
    unread: list[UnreadFile] = []
    while wrapper := _wrapper(trees[-1], top.name):
        beside = [(parts, item) for parts, item in trees[-1].members if parts[0] != wrapper]
        unread += _ArchiveFolder("", beside).unread_files()
        trees.append(trees[-1].subfolders()[wrapper])
    found = tree_listing(trees, request)

    origins = ["side files"] if any(item.label for _, item in members) else []
    warnings = list(contents.warnings)
    if samples.extras:
        shown = listing(sorted(samples.extras), 3)
        warnings.append(f"Passing over what only goes with another image in {path}: {shown}.")
    return replace(
        found,
        entries=chain(found.entries, unread),
        origins=[*origins, *found.origins],
        warnings=[*found.warnings, *warnings],
        shard=path,
    )


def _wrapper(tree: _ArchiveFolder, stem: str) -> str | None:
    """Return the folder that all pictures share. The last is a class, unless the archive is named after it."""
    images = [parts for parts, _ in tree.members if is_image_name(parts[-1])]
    folders = {parts[0] for parts in images}
    if len(folders) != 1 or any(len(parts) == 1 for parts in images):
        return None
    folder = folders.pop()
    return folder if folder == stem or any(len(parts) > 2 for parts in images) else None


def _read_start(item: EncodedItem) -> bytes:
    try:
        return item.read_start(SIGNATURE_BYTES)
    except UnreadableImageError:
        return b""
