"""The one way from images to features.

items ──► Loader ──► Batch ──► Backend ──► Encoded ──► the caller, or the cache
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import numpy as np
from torch import Tensor

from rlle.data.items import Item
from rlle.data.loading.batches import Batch
from rlle.data.loading.loader import Loader
from rlle.data.reading import ImageReader, Outcome
from rlle.errors import RlleError
from rlle.inference.backends import choose_backend
from rlle.inference.cache_keys import features_key, patches_key
from rlle.inference.encoder import Encoded, PatchTap, no_images
from rlle.inference.feature_cache import FeatureCache
from rlle.inference.features import Features, Tables, from_all_ranks, rows_of
from rlle.models.ensemble import Classifier
from rlle.runtime.device import Compute
from rlle.runtime.events import listening, log, progress
from rlle.runtime.ranks import ShardedStream, ranks
from rlle.runtime.streams import map_in_streams, one_ahead, stream_count, thread_count


@dataclass(frozen=True)
class EncodedBatch:
    """A `Batch`, with what the backbone made of its pixels in their place."""

    paths: list[str]
    errors: list[str | None]
    sizes: list[tuple[int, int]]
    encoded: Encoded


class Extractor:
    """A classifier's backbone, fed with images. Its weights must not change while this is in use.

    Under torchrun each rank takes its share of the images, and all ranks get all the results.

    Args:
        classifier: Its backbone and its preprocessing count.
        compute: It decides the loader and the backend.
        patch_tap: What the same pass should tell of the images' patches.
        reader: That of the command's earlier extractor, so that an unreadable image is named once.
    """

    def __init__(
        self,
        classifier: Classifier,
        compute: Compute,
        patch_tap: PatchTap | None = None,
        reader: ImageReader | None = None,
    ) -> None:
        self.classifier = classifier
        self.compute = compute
        self.patch_tap = patch_tap
        self.loader = Loader.of(classifier.preprocessing, compute)
        self.backend = choose_backend(classifier, compute, patch_tap)
        self.reader = reader or ImageReader(self.loader)
        self.batch_size = compute.batch_size_at(classifier.preprocessing.size)
        self._no_images = no_images(classifier.heads.features, patch_tap)

    def tapping(self, patch_tap: PatchTap) -> "Extractor":
        return Extractor(self.classifier, self.compute, patch_tap, self.reader)

    def stream(self, items: Iterable[Item], *, live: bool = False) -> Generator[EncodedBatch, None, None]:
        """Yield each batch as it is done. Nothing is cached or kept, so several threads may stream at once.

        Args:
            items: The images.
            live: The items arrive over time.
        """
        if ranks().count == 1:
            yield from self._encoded(items, live=live)
            return
        sharded = ShardedStream(ranks(), items, self.batch_size, lambda item: item.path)
        with closing(self._encoded(sharded, live=live)) as own:
            yield from sharded.collect(own)

    def extract(self, items: Sequence[Item], title: str | None) -> Features:
        """Return the features of all readable `items`, from the cache where it has them. Copies are computed once.

        Without a `title`, no progress is shown.
        """
        with nullcontext() if title is not None else listening(None):
            outcomes, own = self._extract_share(self.reader.own_share(items), title or "")
        images, rows = self.reader.gather(items, outcomes)
        tables = {name: rows_of(from_all_ranks(table, len(items)), rows) for name, table in own.items()}
        return Features(images.items, images.digests, **tables)

    def _extract_share(self, items: Sequence[Item], title: str) -> tuple[list[Outcome], dict[str, Tensor]]:
        """Return an outcome for each item, and a row of each table. An unreadable item's rows mean nothing."""
        outcomes = self.reader.digests(items, title)
        tables = Tables(outcomes, like=_kept(self._no_images))
        if not tables.missing:
            return outcomes, tables.by_name
        for name, cache in self._caches.items():
            for digest, row in cache.read(tables.missing_from(name)):
                tables.fill(name, digest, row)
        errors = {}
        if missing := tables.missing:
            errors = self._compute_into(tables, {digest: items[row] for digest, row in missing.items()}, title)
        elif title:
            log.info("%s: using cached features.", title)
        return [errors.get(outcome, outcome) for outcome in outcomes], tables.by_name

    def _compute_into(self, tables: Tables, items: dict[bytes, Item], title: str) -> dict[Outcome, str]:
        """Fill the tables and the cache, and return the errors by digest."""
        errors: dict[Outcome, str] = {}
        digests = iter(items)
        batches = self._encoded(list(items.values()), padded=True)
        try:
            with progress(title, len(items)) as advance, closing(batches):
                for batch in batches:
                    outcomes = list(zip(batch.errors, digests, strict=False))
                    errors |= {digest: error for error, digest in outcomes if error}
                    self._keep(tables, [digest for error, digest in outcomes if not error], batch.encoded)
                    advance(len(outcomes))
        finally:
            for cache in self._caches.values():
                cache.flush()  # After an interruption too.
        return errors

    def _keep(self, tables: Tables, digests: list[bytes], encoded: Encoded) -> None:
        for name, rows in _kept(encoded).items():
            for digest, row in zip(digests, rows.numpy(), strict=True):
                if digest in tables.missing_from(name):
                    tables.fill(name, digest, row)
                    self._caches[name].add(digest, row)

    def _encoded(
        self, items: Iterable[Item], *, live: bool = False, padded: bool = False
    ) -> Generator[EncodedBatch, None, None]:
        """Run the batches in whichever way keeps the device busiest."""
        thread_count()  # This may be the thread's first use of torch.
        with closing(self.loader.batches(items, self.batch_size, live=live)) as loaded:
            first = list(islice(loaded, 1))
            self.backend.prepare()  # Before several streams ask for it at once.
            batches = chain(first, loaded)
            # A lone batch is faster on all the threads. Reading ahead would hold a live source's rows back.
            is_serial = live or not (padded or (first and len(first[0].paths) == self.batch_size))
            if self.compute.device.type == "cuda" and not is_serial:
                yield from (pending() for pending in one_ahead(self._launch(batch, padded) for batch in batches))
            else:
                streams = 1 if is_serial else stream_count(self.compute.device)
                yield from map_in_streams(lambda batch: self._launch(batch, padded)(), batches, streams)

    def _launch(self, batch: Batch, padded: bool) -> Callable[[], EncodedBatch]:
        pixels = batch.pixels
        count = len(pixels)
        if padded and 0 < count < self.batch_size:
            # Kernels round differently at each batch size. At one size, a row does not depend on what was cached.
            pixels = np.concatenate([pixels, np.zeros((self.batch_size - count, *pixels.shape[1:]), np.uint8)])
        pending = self.backend.launch(pixels) if count else lambda: self._no_images
        return lambda: EncodedBatch(batch.paths, batch.errors, batch.sizes, self._finite(pending().first(count)))

    def _finite(self, encoded: Encoded) -> Encoded:
        if not all(np.isfinite(tensor.numpy()).all() for tensor in encoded.present.values()):
            precision = self.compute.precision
            advice = "Its weights are unusable" if precision == "fp32" else "Try --precision fp32"
            raise RlleError(f"The backbone's output is not finite at precision {precision}. {advice}.")
        return encoded

    @cached_property
    def _caches(self) -> dict[str, FeatureCache]:
        """One for each table. So a pass for an image's patches also serves whoever wants its features alone."""
        key = features_key(self.classifier, self.backend.identity)
        caches = {"values": FeatureCache(key)}
        if self.patch_tap:
            caches["strangeness" if self.patch_tap.bank else "patches"] = FeatureCache(patches_key(key, self.patch_tap))
        return caches


def _kept(encoded: Encoded) -> dict[str, Tensor]:
    """Return what is kept of a pass, under the names that `Features` has for it."""
    patches = None if encoded.patches is None else encoded.patches.half()
    tables = {"values": encoded.features, "strangeness": encoded.strangeness, "patches": patches}
    return {name: table for name, table in tables.items() if table is not None}
