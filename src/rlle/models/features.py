"""The one place where images become features."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlle.config import Runtime
from rlle.data.items import Item, Unreadable, digest_of
from rlle.data.loading import Batch, load_batches
from rlle.errors import RlleError, UnreadableImageError
from rlle.models.ensemble import Classifier, Normalise
from rlle.models.feature_cache import FeatureCache
from rlle.models.folding import for_inference
from rlle.models.graft import example_images
from rlle.models.openvino_backbone import OpenVinoBackbone
from rlle.models.tables import ROWS_AT_ONCE, new_table, rows_of
from rlle.models.tensor_files import fingerprint
from rlle.runtime.device import Compute, upload
from rlle.runtime.events import listening, log, progress
from rlle.runtime.lanes import in_lanes, lanes_for
from rlle.runtime.ranks import Deal, ranks

Result = TypeVar("Result")

# Part of the cache's key. Raise it when decoding or cropping changes, or cached features go stale.
_PIPELINE_VERSION = 1
_READ_AT_ONCE, _READ_PER_TASK = 2000, 50

# An image's digest, or why it can't be read.
_Identity = bytes | str


@dataclass(frozen=True)
class Features:
    """The readable images of a source, in order."""

    items: list[Item]
    digests: list[bytes]
    values: Tensor  # float32 [images, features], on the CPU; memory-mapped if large

    def __len__(self) -> int:
        return len(self.items)

    def where(self, keep: Sequence[bool] | np.ndarray) -> "Features":
        rows = np.flatnonzero(keep).tolist()
        items, digests = [self.items[row] for row in rows], [self.digests[row] for row in rows]
        return Features(items, digests, rows_of(self.values, rows))

    def first_rows(self) -> dict[bytes, int]:
        """Return the row at which each content first appears."""
        return {digest: row for row, digest in reversed(list(enumerate(self.digests)))}

    def without_repeats(self) -> "Features":
        """Keep the first of the images that have the same content."""
        first = self.first_rows()
        return self.where([first[digest] == row for row, digest in enumerate(self.digests)])


class Extractor:
    """A classifier's backbone on the fast path. Its weights must not change while this is in use.

    Under torchrun each rank takes its share of the images, and all ranks get all the results.
    """

    def __init__(
        self, classifier: Classifier, compute: Compute, *, cached: bool = True, runtime: Runtime = "torch"
    ) -> None:
        self.unreadable: dict[Unreadable, None] = {}
        """Every image that was left out, as an ordered set."""
        self._classifier, self._compute, self._cached, self._runtime = classifier, compute, cached, runtime

    def stream(
        self, items: Iterable[Item], finish: Callable[[Batch, Tensor], Result], *, live: bool = False
    ) -> Generator[Result, None, None]:
        """Yield what `finish` makes of each batch and its readable images' features. It may run on any thread.

        Memory stays flat, and nothing is cached.
        """

        def finished(batch: Batch) -> Result:
            return finish(batch, self._run(batch.pixels))

        if ranks().count == 1:
            yield from self._for_batches(items, finished, live)
            return
        deal = Deal(ranks(), items, self._batch_size, lambda item: item.path)
        with closing(self._for_batches(deal, finished)) as results:
            yield from deal.collect(results)

    def extract(self, items: Sequence[Item], title: str | None) -> Features:
        """Return the features of all `items`, from the cache where it has them. Copies are computed once.

        Without a `title`, no progress is shown.
        """
        if title is None:
            with listening(None):
                return self.extract(items, "")
        if ranks().count > 1:
            ranks().require_same_images(digest_of(*(item.path for item in items)))
        identities, table = _from_all_ranks(*self._extract_share(items[ranks().share], title), len(items))
        for item, identity in zip(items, identities, strict=True):
            if isinstance(identity, str):
                self.leave_out(Unreadable(item.path, identity))
        rows = [row for row, identity in enumerate(identities) if isinstance(identity, bytes)]
        digests = [identity for identity in identities if isinstance(identity, bytes)]
        return Features([items[row] for row in rows], digests, rows_of(table, rows))

    def leave_out(self, failure: Unreadable) -> None:
        if failure not in self.unreadable:
            log.warning("Leaving out %s: %s.", failure.path, failure.error)
            self.unreadable[failure] = None

    def _extract_share(self, items: Sequence[Item], title: str) -> tuple[list[_Identity], Tensor]:
        """Return one identity and one row for each item. An unreadable item's row means nothing."""
        identities = self._identify(items, title)
        rows: dict[bytes, list[int]] = {}
        for row, identity in enumerate(identities):
            if isinstance(identity, bytes):
                rows.setdefault(identity, []).append(row)
        table = new_table(len(items), self._width)
        values, missing = table.numpy(), dict(rows)
        for digest, features in self._cache.read(rows) if self._cache else ():
            values[missing.pop(digest)] = features
        if rows and title and not missing:
            log.info("%s: using cached features.", title)
        needed = {digest: items[first] for digest, (first, *_) in missing.items()}
        for digest, outcome in self._compute_rows(needed, title) if needed else ():
            if isinstance(outcome, str):
                for row in rows[digest]:
                    identities[row] = outcome
            else:
                values[rows[digest]] = outcome
        return identities, table

    def _identify(self, items: Sequence[Item], title: str) -> list[_Identity]:
        identities: list[_Identity] = []
        shown = progress(f"{title}, reading", len(items)) if len(items) > _READ_AT_ONCE else nullcontext(lambda _: None)
        with ThreadPoolExecutor(self._compute.workers) as pool, shown as advance:
            for start in range(0, len(items), _READ_AT_ONCE):
                part = items[start : start + _READ_AT_ONCE]
                tasks = (part[at : at + _READ_PER_TASK] for at in range(0, len(part), _READ_PER_TASK))
                identities.extend(chain.from_iterable(pool.map(lambda task: list(map(_identity, task)), tasks)))
                advance(len(part))
        return identities

    def _compute_rows(self, items: dict[bytes, Item], title: str) -> Iterator[tuple[bytes, np.ndarray | str]]:
        digests = iter(items)
        batches = self._for_batches(items.values(), lambda batch: (batch, self._run_padded(batch.pixels).cpu().numpy()))
        try:
            with progress(title, len(items)) as advance, closing(batches):
                for batch, features in batches:
                    rows = iter(features)
                    for error, digest in zip(batch.errors, digests, strict=False):
                        row = error or next(rows)
                        if self._cache and not isinstance(row, str):
                            self._cache.add(digest, row)
                        yield digest, row
                    advance(len(batch.items))
        finally:
            if self._cache:  # After an interruption too.
                self._cache.flush()

    def _for_batches(
        self, items: Iterable[Item], function: Callable[[Batch], Result], live: bool = False
    ) -> Generator[Result, None, None]:
        compute, preprocessing = self._compute, self._classifier.preprocessing
        _ = self._network  # Built once, before the lanes race for it.
        batches = load_batches(items, preprocessing, batch_size=self._batch_size, workers=compute.workers, live=live)
        with closing(batches):
            # Reading ahead would hold a live source's rows back until more images arrive.
            yield from in_lanes(function, batches, 1 if live else lanes_for(compute.device))

    def _run_padded(self, pixels: np.ndarray) -> Tensor:
        # Kernels round differently at each batch size. At one size, a row does not depend on what was cached.
        padding = np.zeros((self._batch_size - len(pixels), *pixels.shape[1:]), np.uint8)
        return self._run(np.concatenate([pixels, padding]) if len(padding) else pixels)[: len(pixels)]

    def _run(self, pixels: np.ndarray) -> Tensor:
        compute = self._compute
        if not len(pixels):
            return torch.empty(0, self._width)
        network = self._network
        with torch.inference_mode(), compute.autocast():
            features: Tensor = network(upload(torch.from_numpy(pixels), compute.device)).flatten(1).float()
        if not features.isfinite().all():
            advice = "Its weights are unusable" if compute.precision == "fp32" else "Try --precision fp32"
            raise RlleError(f"The backbone's output is not finite at precision {compute.precision}. {advice}.")
        return features

    @property
    def _batch_size(self) -> int:
        return self._compute.batch_size_at(self._classifier.preprocessing.size)

    @property
    def _width(self) -> int:
        return self._classifier.heads.features

    @cached_property
    def _network(self) -> Callable[[Tensor], Tensor]:
        if self._runtime == "openvino":
            return OpenVinoBackbone(self._classifier, self._compute, self._key)
        preprocessing = self._classifier.preprocessing
        backbone = for_inference(self._classifier.backbone, example_images(preprocessing.size, 1), self._compute)
        return nn.Sequential(Normalise(preprocessing).to(self._compute.device), backbone)

    @cached_property
    def _cache(self) -> FeatureCache | None:
        return FeatureCache(self._key) if self._cached else None

    @property
    def _key(self) -> str:
        classifier = self._classifier
        return digest_of(
            f"{_PIPELINE_VERSION} {self._compute.precision} {self._compute.device.type}",
            classifier.origin.architecture.model_dump_json(),
            classifier.preprocessing.model_dump_json(),
            fingerprint(classifier.backbone.state_dict()),
        ).hex()


def _identity(item: Item) -> _Identity:
    try:
        return item.digest()
    except UnreadableImageError as error:
        return str(error)


def _from_all_ranks(identities: list[_Identity], table: Tensor, count: int) -> tuple[list[_Identity], Tensor]:
    """Put the ranks' shares back in the order of the images."""
    everyone = ranks()
    if everyone.count == 1:
        return identities, table
    all_identities: list[_Identity] = [""] * count
    for index, theirs in enumerate(everyone.gather(identities)):
        all_identities[index :: everyone.count] = theirs
    whole = new_table(count, table.shape[1])
    for start in range(0, -(count // -everyone.count), ROWS_AT_ONCE):
        for index, part in enumerate(everyone.gather(table[start : start + ROWS_AT_ONCE].numpy())):
            whole.numpy()[index :: everyone.count][start : start + ROWS_AT_ONCE] = part
    return all_identities, whole
