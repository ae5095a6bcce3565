"""Each image's strangeness to a bank of patches.

An image is never compared with the patches of its own group, so a training image is as strange as a new one would be.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.table import ImageTable, Row
from rlle.core.patch_bank import strangeness_of
from rlle.data.names import canonical
from rlle.errors import RlleError
from rlle.inference.encoder import PatchTap
from rlle.inference.extractor import Extractor
from rlle.runtime.events import progress

MOST_KEPT_IMAGES = 2048
"""An image's patches take about 200 kB, in the cache and in a temporary file."""
MOST_WITH_PATCHES = 1024
"""So many calibration images keep their strangest patches in the checkpoint."""
# When the bank grows, an image's strangest patches are almost always among those that were strangest before.
_KEPT_PATCHES = 16
_TITLE = "Patches"
_CHANGED = "Some images changed while rlle was reading them. Run it again."


class Measure:
    """Gives rows their strangeness to the model's bank, with the arithmetic that `score` uses."""

    def __init__(self, model: Checkpoint, table: ImageTable, extractor: Extractor) -> None:
        assert model.bank is not None
        self._bank = model.bank
        self._extractor = extractor.tapping(PatchTap(model.bank.layer))
        self._compute = extractor.compute
        self._dtype = self._compute.dtype if self._compute.runtime == "torch" else torch.float32
        self._sections = {canonical(name): at for at, name in enumerate(model.classifier.classes)}
        with self._compute.kernels():
            self._search = self._bank.search(self._compute.device, self._dtype)
        self._owners_by_group = defaultdict(list)
        for row in table:
            self._owners_by_group[row.group].append(owner_number(row.digest))

    def of_patches(self, rows: Sequence[Row], vectors: Tensor) -> Iterator[Row]:
        """`vectors` holds all their patches, [images, rows, columns, channels]."""
        with progress("Comparing patches", len(rows)) as advance:
            for row, own in zip(rows, vectors, strict=True):
                yield self._measured(row, own)
                advance(1)

    def of_images(self, rows: Sequence[Row]) -> Iterator[Row]:
        if len(rows) <= MOST_KEPT_IMAGES:
            yield from self.of_patches(rows, patches_of(rows, self._extractor)) if rows else ()
            return
        waiting = iter(rows)
        batches = self._extractor.stream([row.as_item() for row in rows])
        with closing(batches), progress(_TITLE, len(rows)) as advance:
            for batch in batches:
                if any(batch.errors):
                    raise RlleError(_CHANGED)
                assert batch.encoded.patches is not None
                yield from map(self._measured, islice(waiting, len(batch.paths)), batch.encoded.patches.half())
                advance(len(batch.paths))

    def again(self, row: Row) -> Row:
        """Measure the patches that the row has kept. They speak only for its own section."""
        assert row.patches is not None and row.strangeness is not None
        section = self.section_of(row)
        strangeness = row.strangeness.copy()
        strangeness[section] = strangeness_of(self._distances(row, torch.from_numpy(row.patches)[None]))[0, section]
        return replace(row, strangeness=strangeness)

    def section_of(self, row: Row) -> int:
        assert row.strangeness is not None
        own = self._sections.get(row.label or "", int(row.strangeness.argmin()))
        return min(own, self._bank.section_count - 1)

    def _measured(self, row: Row, vectors: Tensor) -> Row:
        distances = self._distances(row, vectors)
        row = replace(row, strangeness=strangeness_of(distances)[0].numpy())
        by_patch = distances[0, :, :, self.section_of(row)].flatten()
        strangest = by_patch.topk(min(_KEPT_PATCHES, len(by_patch))).indices
        return replace(row, patches=vectors.flatten(0, 1)[strangest].numpy())

    def _distances(self, row: Row, vectors: Tensor) -> Tensor:
        device = self._compute.device
        others = self._bank.without(torch.tensor(self._owners_by_group[row.group]))
        with self._compute.kernels():
            search = self._search if others is self._bank else others.search(device, self._dtype)
            return search.distances(vectors[None].to(device)).float().cpu()


def with_few_patches(table: ImageTable) -> ImageTable:
    """Only images that set the threshold need theirs, and a sample of those is enough."""
    needed = sorted(row.digest for row in table if row.sets_threshold and row.patches is not None)
    kept = set(needed[:MOST_WITH_PATCHES])
    return table.put(replace(row, patches=None) for row in table if row.patches is not None and row.digest not in kept)


def patches_of(rows: Sequence[Row], extractor: Extractor) -> Tensor:
    images = extractor.extract([row.as_item() for row in rows], _TITLE)
    if images.digests != [row.digest for row in rows]:
        raise RlleError(_CHANGED)
    assert images.patches is not None
    return images.patches


def owner_number(digest: bytes) -> int:
    """Return what stands for an image in a bank."""
    return int.from_bytes(digest[:8], "little", signed=True)
