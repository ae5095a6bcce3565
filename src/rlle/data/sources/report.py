"""Step 3: hand on a source's images, and say what was doubtful or left out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from rlle.data.items import BrokenItem, Item
from rlle.data.pages import pages_of
from rlle.data.sources.base import Listing, UnreadFile
from rlle.data.sources.parse.file_kinds import why_unread
from rlle.errors import listing
from rlle.runtime.events import log


def reported(listings: Iterable[Listing], source: str) -> Iterator[Item]:
    """Yield the images as they are found. What can only be counted at the end is said then."""
    expected_classes: set[str] = set()
    found_classes: set[str | None] = set()
    shard_warnings: dict[str, dict[str, str]] = defaultdict(dict)
    for each in listings:
        expected_classes.update(each.classes)
        for warning in each.warnings:
            if each.shard:
                fault = warning.replace(each.shard, "").partition(":")[0]
                shard_warnings[fault][each.shard] = warning
            else:
                log.warning("%s", warning)
        for entry in each.entries:
            if isinstance(entry, UnreadFile):
                yield BrokenItem(entry.path, None, why_unread(entry.kind))
            else:
                found_classes.add(entry.label)
                yield from pages_of(entry)
    _warn_of_shards(shard_warnings.values())
    empty = sorted(expected_classes - found_classes)
    if empty and found_classes - {None}:
        log.warning("Leaving out the classes of %s that have no images: %s.", source, listing(empty))


def _warn_of_shards(faults: Iterable[Mapping[str, str]]) -> None:
    """Hundreds of shards with one fault make one warning."""
    for warnings in faults:
        first, *others = warnings
        rest = f" The same goes for {len(others):,} more: {listing(others, 3)}." if others else ""
        log.warning("%s%s", warnings[first], rest)
