"""The one place where images become features."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlle.data.items import Item, Unreadable, digest_of
from rlle.data.loading import Batch, load_batches
from rlle.errors import RlleError, UnreadableImageError
from rlle.models.ensemble import Classifier, Normalise
from rlle.models.feature_cache import FeatureCache
from rlle.models.folding import for_inference
from rlle.models.graft import example_images
from rlle.models.tensor_files import fingerprint
from rlle.runtime.device import Compute
from rlle.runtime.events import listening, log, progress
from rlle.runtime.lanes import in_lanes, lanes_for

Result = TypeVar("Result")

# Part of the cache's key. Raise it when decoding or cropping changes, or cached features go stale.
_PIPELINE_VERSION = 1
_READ_AT_ONCE = 2000


@dataclass(frozen=True)
class Features:
    """The readable images of a source, in order."""

    items: list[Item]
    digests: list[bytes]
    values: Tensor  # float32 [images, features], on the CPU

    def __len__(self) -> int:
        return len(self.items)

    def where(self, keep: Sequence[bool] | np.ndarray) -> "Features":
        rows = np.flatnonzero(keep).tolist()
        return Features([self.items[row] for row in rows], [self.digests[row] for row in rows], self.values[rows])

    def first_rows(self) -> dict[bytes, int]:
        """Return the row at which each content first appears."""
        return {digest: row for row, digest in reversed(list(enumerate(self.digests)))}

    def without_repeats(self) -> "Features":
        """Keep the first of the images that have the same content."""
        first = self.first_rows()
        return self.where([first[digest] == row for row, digest in enumerate(self.digests)])


class Extractor:
    """A classifier's backbone on the fast path. Its weights must not change while this is in use."""

    def __init__(self, classifier: Classifier, compute: Compute, *, cached: bool = True) -> None:
        self.unreadable: dict[Unreadable, None] = {}
        """Every image that was left out, as an ordered set."""
        self._classifier = classifier
        self._compute = compute
        self._cached = cached

    def stream(
        self, items: Iterable[Item], finish: Callable[[Batch, Tensor], Result], *, live: bool = False
    ) -> Generator[Result, None, None]:
        """Yield what `finish` makes of each batch and its readable images' features. It may run on any thread.

        Memory stays flat, and nothing is cached.
        """
        return self._for_batches(items, lambda batch: finish(batch, self._run(batch.pixels)), live)

    def extract(self, items: Sequence[Item], title: str | None) -> Features:
        """Return the features of all `items`, from the cache where it has them. Copies are computed once.

        Without a `title`, no progress is shown.
        """
        if title is None:
            with listening(None):
                return self.extract(items, "")
        digests = self._digests(items, title)
        distinct = {digest: item for item, digest in zip(items, digests, strict=True) if isinstance(digest, bytes)}
        rows: dict[bytes, np.ndarray | str] = dict(self._cache.read(distinct)) if self._cache else {}
        if missing := {digest: item for digest, item in distinct.items() if digest not in rows}:
            rows.update(zip(missing, self._compute_rows(missing, title), strict=True))
        elif rows and title:
            log.info("%s: using cached features.", title)

        kept = []
        for item, digest in zip(items, digests, strict=True):
            row = digest if isinstance(digest, str) else rows[digest]
            if isinstance(row, str):
                self.leave_out(Unreadable(item.path, row))
            elif isinstance(digest, bytes):
                kept.append((item, digest, row))
        values = np.stack([row for *_, row in kept]) if kept else np.empty((0, self._width), np.float32)
        return Features([item for item, *_ in kept], [digest for _, digest, _ in kept], torch.from_numpy(values))

    def _digests(self, items: Sequence[Item], title: str) -> list[bytes | str]:
        digests: list[bytes | str] = []
        shown = progress(f"{title}, reading", len(items)) if len(items) > _READ_AT_ONCE else nullcontext(lambda _: None)
        with ThreadPoolExecutor(self._compute.workers) as pool, shown as advance:
            for start in range(0, len(items), _READ_AT_ONCE):
                digests.extend(pool.map(_digest, items[start : start + _READ_AT_ONCE]))
                advance(len(digests) - start)
        return digests

    def leave_out(self, failure: Unreadable) -> None:
        if failure not in self.unreadable:
            log.warning("Leaving out %s: %s.", failure.path, failure.error)
            self.unreadable[failure] = None

    def _compute_rows(self, items: dict[bytes, Item], title: str) -> Iterator[np.ndarray | str]:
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
                        yield row
                    advance(len(batch.items))
        finally:
            if self._cache:  # After an interruption too.
                self._cache.flush()

    def _for_batches(
        self, items: Iterable[Item], function: Callable[[Batch], Result], live: bool = False
    ) -> Generator[Result, None, None]:
        compute, preprocessing = self._compute, self._classifier.preprocessing
        _ = self._network  # Built once, before the lanes race for it.
        batches = load_batches(items, preprocessing, batch_size=compute.batch_size, workers=compute.workers, live=live)
        with closing(batches):
            # Reading ahead would hold a live source's rows back until more images arrive.
            yield from in_lanes(function, batches, 1 if live else lanes_for(compute.device))

    def _run_padded(self, pixels: np.ndarray) -> Tensor:
        # Kernels round differently at each batch size. At one size, a row does not depend on what was cached.
        padding = np.zeros((self._compute.batch_size - len(pixels), *pixels.shape[1:]), np.uint8)
        return self._run(np.concatenate([pixels, padding]) if len(padding) else pixels)[: len(pixels)]

    def _run(self, pixels: np.ndarray) -> Tensor:
        compute = self._compute
        if not len(pixels):
            return torch.empty(0, self._width)
        network = self._network
        with torch.inference_mode(), compute.autocast():
            features: Tensor = network(torch.from_numpy(pixels).to(compute.device)).flatten(1).float()
        if not features.isfinite().all():
            advice = "Its weights are unusable" if compute.precision == "fp32" else "Try --precision fp32"
            raise RlleError(f"The backbone's output is not finite at precision {compute.precision}. {advice}.")
        return features

    @property
    def _width(self) -> int:
        return self._classifier.heads.features

    @cached_property
    def _network(self) -> nn.Module:
        preprocessing = self._classifier.preprocessing
        backbone = for_inference(self._classifier.backbone, example_images(preprocessing.size, 1), self._compute)
        return nn.Sequential(Normalise(preprocessing).to(self._compute.device), backbone)

    @cached_property
    def _cache(self) -> FeatureCache | None:
        if not self._cached:
            return None
        classifier = self._classifier
        key = digest_of(
            f"{_PIPELINE_VERSION} {self._compute.precision} {self._compute.device.type}",
            classifier.origin.architecture.model_dump_json(),
            classifier.preprocessing.model_dump_json(),
            fingerprint(classifier.backbone.state_dict()),
        )
        return FeatureCache(key.hex())


def _digest(item: Item) -> bytes | str:
    try:
        return item.digest()
    except UnreadableImageError as error:
        return str(error)
