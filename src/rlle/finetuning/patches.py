"""The bank of a `local` model, which `finetune` draws and `teach` keeps up to date."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.table import CALIBRATES, TRAINS, ImageTable, Role, Row
from rlle.core.clusters import is_steady
from rlle.core.patch_bank import (
    MOST_SECTIONS,
    PatchBank,
    PatchLayer,
    TrainingPatches,
    draw_bank,
    grow_bank,
)
from rlle.core.strays import find_strays_by_patches, find_strays_by_strangeness
from rlle.data.items import Item, digest_of
from rlle.data.names import canonical
from rlle.errors import InputError
from rlle.finetuning.finding import Places, find_images
from rlle.finetuning.fit import clusters_of
from rlle.finetuning.rows import features_of, group_numbers, labels_of, strata_of
from rlle.finetuning.strangeness import (
    MOST_KEPT_IMAGES,
    MOST_WITH_PATCHES,
    Measure,
    owner_number,
    patches_of,
    with_few_patches,
)
from rlle.inference.encoder import PatchTap
from rlle.inference.extractor import Extractor
from rlle.inference.features import Features, rows_of
from rlle.models.ensemble import Classifier
from rlle.models.graft import example_images
from rlle.models.light_copy import light_copy
from rlle.models.patch_layers import find_patch_layer
from rlle.runtime.device import Compute
from rlle.runtime.events import log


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


def keeping_patches(extractor: Extractor) -> Callable[[Sequence[Item], str], Features]:
    """Return a way to read images in which one pass gives their features, and caches their patches for later."""
    tapped = extractor.tapping(PatchTap(patch_layer_of(extractor.classifier, extractor.compute)))

    def read(items: Sequence[Item], title: str) -> Features:
        if len(items) > MOST_KEPT_IMAGES:
            return extractor.extract(items, title)
        return replace(tapped.extract(items, title), patches=None)

    return read


def with_new_bank(
    model: Checkpoint, table: ImageTable, extractor: Extractor, *, finds_strays: bool
) -> tuple[Checkpoint, ImageTable]:
    """Draw a bank from the table's training images, and give every row that calibrates its strangeness.

    Args:
        model: It gives the classes and the seed.
        table: Its images must be at hand.
        extractor: That of the model's final backbone.
        finds_strays: First set aside the images with a glaring spot.
    """
    assert model.training and model.training.head_settings
    seed = model.training.head_settings.seed
    classes = model.classifier.classes
    layer = patch_layer_of(model.classifier, extractor.compute)
    extractor = extractor.tapping(PatchTap(layer))
    count = len(classes) if model.kind.learns_labels and len(classes) <= MOST_SECTIONS else 1
    sample = _sample(table.having(*TRAINS), seed)
    vectors = patches_of(sample, extractor)
    model = replace(model, clusters=clusters_of(model, sample))
    clusters = _cluster_of_each(model, sample)
    if finds_strays:
        marks = find_strays_by_patches(vectors, clusters, group_numbers(sample))
        marks &= torch.tensor([not row.is_a_lesson for row in sample])
        table = table.put(replace(row, role=Role.STRAY) for row in compress(sample, marks))
        kept = (~marks).nonzero()[:, 0].tolist()
        sample, vectors, clusters = [sample[at] for at in kept], rows_of(vectors, kept), clusters[kept]
    training = _training_patches(sample, vectors, classes, count)
    bank = draw_bank(layer, training, count, seed, kinds=len(clusters.unique()))
    model = replace(model, bank=_with_spreads(bank, model, sample))
    table = table.put(Measure(model, table, extractor).of_patches(sample, vectors))
    others = [row for row in table.having(*CALIBRATES) if row.strangeness is None]
    return model, with_measured(model, table, others, extractor, finds_strays=finds_strays)


def with_measured(
    model: Checkpoint, table: ImageTable, rows: Sequence[Row], extractor: Extractor, *, finds_strays: bool = True
) -> ImageTable:
    """Give calibration images that are at hand their strangeness, and set aside those with a glaring spot."""
    measure = Measure(model, table, extractor)
    rows = list(measure.of_images(rows))
    if finds_strays and rows:
        strangeness = torch.tensor(
            [float(row.strangeness[measure.section_of(row)]) for row in rows if row.strangeness is not None]
        )
        marks = find_strays_by_strangeness(strangeness, _cluster_of_each(model, rows)).tolist()
        rows = [
            replace(row, role=Role.STRAY) if mark and not row.is_a_lesson else row
            for row, mark in zip(rows, marks, strict=True)
        ]
    return with_few_patches(table.put(rows))


def with_changed_bank(
    old: Checkpoint, new: Checkpoint, table: ImageTable, lesson: Sequence[Row], extractor: Extractor, places: Places
) -> tuple[Checkpoint, ImageTable]:
    """Bring the bank, if there is one, up to date, and measure the calibration images against it again.

    Patches follow their images' labels, those of forgotten images go, and the new images add some.

    Args:
        old: The model that is taught.
        new: It has the classes after the lesson.
        table: The old model's, with the lesson in it.
        lesson: The rows that are new, or have a new label.
        extractor: That of the model's backbone.
        places: Where the earlier images are, for a file of format 4.
    """
    if old.bank is None:
        return new, table
    assert old.training and old.training.head_settings
    seed = old.training.head_settings.seed
    classes = new.classifier.classes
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
        bank = grow_bank(bank, _training_patches(sample, patches_of(sample, extractor), classes, count), seed)
    if by_class:  # A few images of a new class are no reason to stop looking for cracks on the others.
        decisive = set(compress(old.classifier.classes, old.bank.decisive.tolist()))
        bank = replace(bank, decisive=torch.tensor([name in decisive for name in classes]))
    has_changed = not torch.equal(bank.owners, old.bank.owners) or not torch.equal(bank.sections, old.bank.sections)
    new = replace(new, bank=replace(bank, spreads=old.bank.spreads))
    if has_changed and old.bank.spreads is not None:
        training = table.having(*TRAINS)
        new = replace(new, clusters=clusters_of(new, training))
        new = replace(new, bank=_with_spreads(bank, new, training))
    measure = Measure(new, table, extractor)
    if has_changed:
        at_hand = {row.digest for row in present}
        earlier = [row for row in table if row.sets_threshold and row.digest not in at_hand]
        table = table.put(_measured_again(earlier, measure, old, places, extractor.compute.workers))
    table = table.put(measure.of_images(present))
    # Such a row is a corrected training image whose file is gone, of a model that was too large to measure them all.
    unmeasured = (row for row in table.having(*CALIBRATES) if row.strangeness is None)
    return new, with_few_patches(table.put(replace(row, role=Role.TRAINING) for row in unmeasured))


def _measured_again(rows: Sequence[Row], measure: Measure, old: Checkpoint, places: Places, workers: int) -> list[Row]:
    """A distance to the old bank would misplace the threshold. So a row that can't be measured no longer sets it."""
    measured = [measure.again(row) for row in rows if row.patches is not None]
    lacking = [row for row in rows if row.patches is None]
    if lacking and 2 * len(measured) < min(len(rows), MOST_WITH_PATCHES):
        found = find_images(lacking, old, places, workers)
        measured += measure.of_images([replace(row, item=found[row.digest]) for row in lacking if row.digest in found])
        lacking = [row for row in lacking if row.digest not in found]
    if 2 * len(measured) >= min(len(rows), MOST_WITH_PATCHES):
        return [*measured, *(replace(row, labels_only=True) for row in lacking)]
    log.warning(
        "%s is from an older rlle, and %d of its calibration images can't be found to measure them again. It will "
        "miss more faults than it need, unless you say where they are with --train.",
        places.model,
        len(lacking),
    )
    return measured


def _with_spreads(bank: PatchBank, model: Checkpoint, rows: Sequence[Row]) -> PatchBank:
    """`rows` holds the images that its patches came from. Spreads help only where the pictures are all but alike."""
    clusters = _cluster_of_each(model, rows)
    width = model.classifier.heads.features
    for cluster in clusters.unique():
        own = [row for row in compress(rows, clusters == cluster) if row.features is not None]
        if not is_steady(features_of(own, width), torch.zeros(len(own))):
            clusters[clusters == cluster] = -1
    place = {owner_number(row.digest): at for at, row in enumerate(rows)}
    images = torch.tensor([place.get(owner, 0) for owner in bank.owners.tolist()])
    return bank.with_spreads(group_numbers(rows)[images], clusters[images])


def _cluster_of_each(model: Checkpoint, rows: Sequence[Row]) -> Tensor:
    labels = torch.tensor(strata_of(rows, model.classifier.classes) if model.kind.learns_labels else [0] * len(rows))
    if model.clusters is None or any(row.features is None for row in rows):
        return labels
    heads = model.classifier.heads
    return model.clusters.assign(features_of(rows, heads.features), labels, heads.classes)


def _sample(rows: Iterable[Row], seed: int) -> list[Row]:
    """Return up to about `MOST_KEPT_IMAGES` rows, with the same share of each class, whatever their order."""
    by_label = defaultdict(list)
    for row in sorted(rows, key=lambda row: digest_of(str(seed), row.digest)):
        by_label[row.label].append(row)
    total = sum(map(len, by_label.values()))
    return [row for own in by_label.values() for row in own[: max(1, MOST_KEPT_IMAGES * len(own) // total)]]


def _training_patches(rows: Sequence[Row], vectors: Tensor, classes: Sequence[str], count: int) -> TrainingPatches:
    return TrainingPatches(
        vectors=vectors,
        sections=_sections(rows, classes, count),
        owners=torch.tensor([owner_number(row.digest) for row in rows]),
        groups=torch.tensor([owner_number(row.group) for row in rows]),
    )


def _sections(rows: Sequence[Row], classes: Sequence[str], count: int) -> Tensor:
    labels = labels_of(rows, classes) if count > 1 else None
    return torch.zeros(len(rows), dtype=torch.long) if labels is None else labels


def _following_labels(bank: PatchBank, table: ImageTable, classes: Sequence[str], count: int) -> PatchBank:
    """Move each patch to its image's class, and drop it if its image no longer trains."""
    training = table.having(*TRAINS)
    numbers = [owner_number(row.digest) for row in training]
    section_by_owner = dict(zip(numbers, _sections(training, classes, count).tolist(), strict=True))
    gone = set(bank.owners.tolist()) - section_by_owner.keys()
    if len(gone) == len(bank.owners.unique()):
        raise InputError("That would leave none of the images that the model's patches came from. Run `rlle finetune`.")
    bank = bank.without(torch.tensor(sorted(gone), dtype=torch.long))
    return bank.regrouped(torch.tensor([section_by_owner.get(owner, 0) for owner in bank.owners.tolist()]), count)


def _for_classes(rows: Iterable[Row], before: Sequence[str], after: Sequence[str]) -> Iterator[Row]:
    """Rearrange each row's strangeness for other classes. To a new class, it is taken to be the row's highest."""
    places = {canonical(name): place for place, name in enumerate(before)}
    columns = [places.get(canonical(name), -1) for name in after]
    for row in rows:
        if row.strangeness is not None:
            yield replace(row, strangeness=np.append(row.strangeness, row.strangeness.max())[columns])
