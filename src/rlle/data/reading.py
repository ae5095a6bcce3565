"""Find out, before any network runs, which images can be read and what they hold."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Self

import numpy as np

from rlle.data.images.bit_depth import bit_depth_for
from rlle.data.items import Item, digest_of
from rlle.data.loading.loader import Loader
from rlle.errors import InputError, UnreadableImageError
from rlle.runtime.events import Faults, progress
from rlle.runtime.ranks import ranks

_READ_AT_ONCE, _READ_PER_TASK = 2000, 50
_MOST_INSPECTED = 1000

# An image's digest, or why it can't be read.
Outcome = bytes | str


@dataclass(frozen=True)
class Images:
    """The readable images of a source, in order, with the digests of their content."""

    items: list[Item]
    digests: list[bytes]

    def __len__(self) -> int:
        return len(self.items)

    def where(self, keep: Sequence[bool] | np.ndarray) -> Self:
        return replace(self, items=list(compress(self.items, keep)), digests=list(compress(self.digests, keep)))

    def first_rows(self) -> dict[bytes, int]:
        """Return the row at which each content first appears."""
        return {digest: row for row, digest in reversed(list(enumerate(self.digests)))}

    def without_repeats(self) -> Self:
        """Keep the first of the images that have the same content."""
        first = self.first_rows()
        return self.where([first[digest] == row for row, digest in enumerate(self.digests)])

    def require_any(self, source: str) -> Self:
        if not self.items:
            raise InputError(f"No readable images in {source}. Name a source that holds JPEG, PNG or other images.")
        return self


class ImageReader:
    """Sorts images into readable and unreadable ones. Under torchrun, each rank reads its share."""

    def __init__(self, loader: Loader) -> None:
        self.unreadable: dict[tuple[str, str], None] = {}
        """The path and the reason of every image that was left out, as an ordered set."""
        self.is_quiet = False
        self._loader = loader
        self._faults = Faults("Leaving out")

    def readable(self, items: Sequence[Item], title: str) -> Images:
        """Decode every image once, and leave out those that fail."""
        own = self.own_share(items)
        outcomes = self.digests(own, title)
        batches = self._loader.batches(own, _READ_PER_TASK)
        with closing(batches), progress(title, len(own)) as advance:
            for row, error in enumerate(error for batch in batches for error in batch.errors):
                outcomes[row] = error or outcomes[row]
                advance(1)
        return self.gather(items, outcomes)[0]

    def own_share(self, items: Sequence[Item]) -> Sequence[Item]:
        if ranks().count > 1:
            ranks().require_same_images(digest_of(*(item.path for item in items)))
        return items[ranks().share]

    def digests(self, items: Sequence[Item], title: str) -> list[Outcome]:
        return digests_of(items, self._loader.workers, title)

    def gather(self, items: Sequence[Item], own_outcomes: list[Outcome]) -> tuple[Images, list[int]]:
        """Join the ranks' outcomes, and return the readable images with their rows in `items`."""
        outcomes: list[Outcome] = [""] * len(items)
        for index, theirs in enumerate(ranks().gather(own_outcomes)):
            outcomes[index :: ranks().count] = theirs
        digests = {row: outcome for row, outcome in enumerate(outcomes) if isinstance(outcome, bytes)}
        self.leave_out((item.path, why) for item, why in zip(items, outcomes, strict=True) if isinstance(why, str))
        return Images([items[row] for row in digests], list(digests.values())), list(digests)

    def leave_out(self, failures: Iterable[tuple[str, str]]) -> None:
        """Record each path with its reason, and warn of those that are new."""
        for failure in failures:
            if failure not in self.unreadable:
                self._faults.add(*failure)
                self.unreadable[failure] = None
        if not self.is_quiet:
            self._faults.warn()


def digests_of(items: Sequence[Item], workers: int, title: str) -> list[Outcome]:
    outcomes: list[Outcome] = []
    shown = progress(f"{title}, reading", len(items)) if len(items) > _READ_AT_ONCE else nullcontext(lambda _: None)
    with ThreadPoolExecutor(workers) as pool, shown as advance:
        for start in range(0, len(items), _READ_AT_ONCE):
            part = items[start : start + _READ_AT_ONCE]
            tasks = (part[at : at + _READ_PER_TASK] for at in range(0, len(part), _READ_PER_TASK))
            outcomes.extend(chain.from_iterable(pool.map(lambda task: list(map(_digest, task)), tasks)))
            advance(len(part))
    return outcomes


def _digest(item: Item) -> Outcome:
    try:
        return item.digest()
    except UnreadableImageError as error:
        return str(error)


def detect_bit_depth(items: Sequence[Item], workers: int) -> int | None:
    """Return the smallest usual depth that holds the brightest pixel, but for stuck ones; None if no image is deep."""
    spread = items[:: max(1, -(-len(items) // _MOST_INSPECTED))]
    with ThreadPoolExecutor(workers) as pool:
        peaks = [peak for peak in pool.map(_peak, spread) if peak is not None]
    return bit_depth_for(max(peaks)) if peaks else None


def _peak(item: Item) -> float | None:
    try:
        return item.peak()
    except UnreadableImageError:  # It is named later, when it is decoded.
        return None
