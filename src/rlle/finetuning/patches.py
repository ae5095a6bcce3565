"""The bank of a `local` model, and each image's strangeness to it. `finetune` draws the bank, and `teach` grows it.

An image is never compared with the patches of its own group, so a training image is as strange as a new one would be.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import compress, islice

import numpy as np
import torch
from torch import Tensor

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.table import CALIBRATES, TRAINS, ImageTable, Role, Row
from rlle.core.patch_bank import (
    MOST_SECTIONS,
    PatchBank,
    PatchLayer,
    TrainingPatches,
    draw_bank,
    grow_bank,
    strangeness_of,
)
from rlle.data.items import Item, digest_of
from rlle.data.names import canonical
from rlle.errors import InputError, RlleError
from rlle.finetuning.filling import Read
from rlle.finetuning.rows import labels_of
from rlle.inference.encoder import PatchTap
from rlle.inference.extractor import Extractor
from rlle.inference.features import Features
from rlle.models.ensemble import Classifier
from rlle.models.graft import example_images
from rlle.models.light_copy import light_copy
from rlle.models.patch_layers import find_patch_layer
from rlle.runtime.device import Compute
from rlle.runtime.events import progress

# An image's patches take about 200 kB, in the cache and in a temporary file.
_MOST_KEPT_IMAGES = 2048
_TITLE = "Patches"
_CHANGED = "Some images changed while rlle was reading them. Run it again."


def patch_layer_of(classifier: Classifier, compute: Compute) -> PatchLayer:
    """Return the layer to take patches from, or refuse a backbone that has none.

    Args:
        classifier: The model, on any device.
        compute: That of the run.
    """
    backbone = light_copy(classifier.backbone)
    example = example_images(classifier.preprocessing.size, 1)
    with compute.kernels():
        layer = find_patch_layer(backbone, example.to(next(backbone.parameters()).device))
    if layer is None:
        raise InputError(
            f"--novelty local needs a layer that gives a grid of patches, and {classifier.origin.requested} has none "
            "at this size. Use another backbone, a larger --image-size, or --novelty fused."
        )
    return layer


def keeping_patches(extractor: Extractor, training: Sequence[Item]) -> Read:
    """Return a way to read images in which one pass gives the training images' features and caches their patches.

    Args:
        extractor: The plain one.
        training: The very list that will be read.
    """
    tapped = extractor.tapping(PatchTap(patch_layer_of(extractor.classifier, extractor.compute)))

    def read(items: Sequence[Item], title: str) -> Features:
        if items is not training or len(items) > _MOST_KEPT_IMAGES:
            return extractor.extract(items, title)
        return replace(tapped.extract(items, title), patches=None)

    return read


def with_new_bank(model: Checkpoint, table: ImageTable, extractor: Extractor) -> tuple[Checkpoint, ImageTable]:
    """Draw a bank from the table's training images, and give every row that calibrates its strangeness.

    Args:
        model: It gives the classes and the seed.
        table: Its images must be at hand.
        extractor: That of the model's final backbone.
    """
    assert model.training and model.training.head_settings
    seed = model.training.head_settings.seed
    classes = model.classifier.classes
    layer = patch_layer_of(model.classifier, extractor.compute)
    extractor = extractor.tapping(PatchTap(layer))
    count = len(classes) if model.kind.learns_labels and len(classes) <= MOST_SECTIONS else 1
    sample = _sample(table.having(*TRAINS), seed)
    vectors = _patches_of(sample, extractor)
    bank = draw_bank(layer, _training_patches(sample, vectors, classes, count), count, seed)
    measure = _Measure(bank, table, extractor.compute)
    table = table.put(measure.with_progress(sample, vectors))
    others = [row for row in table.having(*CALIBRATES, Role.UNKNOWN) if row.strangeness is None]
    return replace(model, bank=bank), table.put(_measured(others, extractor, measure))


def with_grown_bank(
    old: Checkpoint, table: ImageTable, lesson: Sequence[Row], classes: Sequence[str], extractor: Extractor
) -> tuple[PatchBank | None, ImageTable]:
    """Bring the bank, if there is one, up to date. Patches follow their images' labels, and the new images add some.

    The earlier images keep their strangeness. More patches can only have lowered it, which errs towards fewer alarms.

    Args:
        old: The model that is taught.
        table: Its table, with the lesson in it.
        lesson: The rows that are new, or have a new label.
        classes: The classes after the lesson.
        extractor: That of the model's backbone.
    """
    if old.bank is None:
        return None, table
    assert old.training and old.training.head_settings
    seed = old.training.head_settings.seed
    extractor = extractor.tapping(PatchTap(old.bank.layer))
    by_class = old.bank.section_count == len(old.classifier.classes)
    count = len(classes) if by_class else 1
    bank = _following_labels(old.bank, table, classes, count)
    if by_class:
        table = table.put(_for_classes(table, old.classifier.classes, classes))

    given = {row.digest for row in lesson}
    present = [row for row in table if row.digest in given and row.item is not None]
    sample = _sample([row for row in present if row.role in TRAINS], seed)
    if sample:
        vectors = _patches_of(sample, extractor)
        bank = grow_bank(bank, _training_patches(sample, vectors, classes, count), seed)
    if by_class:  # A few images of a new class are no reason to stop looking for cracks on the others.
        decisive = set(compress(old.classifier.classes, old.bank.decisive.tolist()))
        bank = replace(bank, decisive=torch.tensor([name in decisive for name in classes]))
    measure = _Measure(bank, table, extractor.compute)
    table = table.put(_measured(present, extractor, measure))
    # Such a row is a corrected training image whose file is gone, of a model that was too large to measure them all.
    unmeasured = (row for row in table.having(*CALIBRATES) if row.strangeness is None)
    return bank, table.put(replace(row, role=Role.TRAINING) for row in unmeasured)


class _Measure:
    """Gives a row its strangeness to the bank, without its own group's patches."""

    def __init__(self, bank: PatchBank, table: ImageTable, compute: Compute) -> None:
        self._bank = bank
        self._compute = compute
        with compute.kernels():
            self._search = bank.search(compute.device)
        self._owners_by_group = defaultdict(list)
        for row in table:
            self._owners_by_group[row.group].append(_number(row.digest))

    def __call__(self, row: Row, vectors: Tensor) -> Row:
        device = self._compute.device
        others = self._bank.without(torch.tensor(self._owners_by_group[row.group]))
        with self._compute.kernels():
            search = self._search if others is self._bank else others.search(device)
            strangeness = strangeness_of(search.distances(vectors[None].to(device))).cpu()
        return replace(row, strangeness=strangeness[0].numpy())

    def with_progress(self, rows: Sequence[Row], vectors: Tensor) -> Iterator[Row]:
        with progress("Comparing patches", len(rows)) as advance:
            for row, own in zip(rows, vectors, strict=True):
                yield self(row, own)
                advance(1)


def _measured(rows: Sequence[Row], extractor: Extractor, measure: _Measure) -> Iterator[Row]:
    if not rows:
        return
    if len(rows) <= _MOST_KEPT_IMAGES:
        yield from measure.with_progress(rows, _patches_of(rows, extractor))
        return
    waiting = iter(rows)
    batches = extractor.stream([row.as_item() for row in rows])
    with closing(batches), progress(_TITLE, len(rows)) as advance:
        for batch in batches:
            if any(batch.errors):
                raise RlleError(_CHANGED)
            assert batch.encoded.patches is not None
            yield from map(measure, islice(waiting, len(batch.paths)), batch.encoded.patches.half())
            advance(len(batch.paths))


def _patches_of(rows: Sequence[Row], extractor: Extractor) -> Tensor:
    images = extractor.extract([row.as_item() for row in rows], _TITLE)
    if images.digests != [row.digest for row in rows]:
        raise RlleError(_CHANGED)
    assert images.patches is not None
    return images.patches


def _sample(rows: Iterable[Row], seed: int) -> list[Row]:
    """Return up to about `_MOST_KEPT_IMAGES` rows, with the same share of each class, whatever their order."""
    by_label = defaultdict(list)
    for row in sorted(rows, key=lambda row: digest_of(str(seed), row.digest)):
        by_label[row.label].append(row)
    total = sum(map(len, by_label.values()))
    return [row for own in by_label.values() for row in own[: max(1, _MOST_KEPT_IMAGES * len(own) // total)]]


def _training_patches(rows: Sequence[Row], vectors: Tensor, classes: Sequence[str], count: int) -> TrainingPatches:
    return TrainingPatches(
        vectors=vectors,
        sections=_sections(rows, classes, count),
        owners=torch.tensor([_number(row.digest) for row in rows]),
        groups=torch.tensor([_number(row.group) for row in rows]),
    )


def _sections(rows: Sequence[Row], classes: Sequence[str], count: int) -> Tensor:
    labels = labels_of(rows, classes) if count > 1 else None
    return torch.zeros(len(rows), dtype=torch.long) if labels is None else labels


def _following_labels(bank: PatchBank, table: ImageTable, classes: Sequence[str], count: int) -> PatchBank:
    """Move each patch to its image's class, and drop it if its image no longer trains."""
    training = table.having(*TRAINS)
    numbers = [_number(row.digest) for row in training]
    section_by_owner = dict(zip(numbers, _sections(training, classes, count).tolist(), strict=True))
    bank = bank.without(torch.tensor(sorted(set(bank.owners.tolist()) - section_by_owner.keys()), dtype=torch.long))
    return bank.regrouped(torch.tensor([section_by_owner.get(owner, 0) for owner in bank.owners.tolist()]), count)


def _for_classes(rows: Iterable[Row], before: Sequence[str], after: Sequence[str]) -> Iterator[Row]:
    """Rearrange each row's strangeness for other classes. To a new class, it is taken to be the row's highest."""
    places = {canonical(name): place for place, name in enumerate(before)}
    columns = [places.get(canonical(name), -1) for name in after]
    for row in rows:
        if row.strangeness is not None:
            yield replace(row, strangeness=np.append(row.strangeness, row.strangeness.max())[columns])


def _number(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little", signed=True)
