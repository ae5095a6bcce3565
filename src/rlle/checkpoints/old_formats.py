"""What formats 1 to 4 store, in today's terms.

Formats 1 and 2 list no images. `finetuning/recall.py` makes their table from the sources that they name.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from rlle.checkpoints.head_settings import HeadSettings, head_settings_for
from rlle.checkpoints.metadata import Metadata, TrainingRecord
from rlle.checkpoints.packing import StoredTable, as_digests
from rlle.checkpoints.table import (
    CALIBRATES,
    FITTED,
    TRAINS,
    AddedBy,
    ImageTable,
    LearntBy,
    Repeat,
    Role,
    Row,
    group_apart,
)
from rlle.core.novelty import Evidence, Scales
from rlle.core.patch_novelty import LEAST_PATCH_DEVIATION
from rlle.core.scaling import Scaling
from rlle.data.items import DIGEST_SIZE, digest_of
from rlle.data.names import canonical
from rlle.settings import FinetuneSettings

_HEAD_SETTINGS = (
    "method", "seed", "holdout", "weight_decay", "head_epochs", "head_steps", "head_lr", "head_batch_size",
    "repulsion_space", "repulsion_weight",
)  # fmt: skip
_HEAD_TRAINING_OF_FORMAT_2 = (3000, 0.001)


@dataclass(frozen=True)
class Manifest(StoredTable):
    """Format 3's list of images. It may list an image several times, and has the features of only some."""

    FORMAT: ClassVar[int] = 3
    PREFIX: ClassVar[str] = "manifest."

    digests: Tensor  # uint8 [entries, 16]
    roles: Tensor  # uint8 [entries]
    labels: Tensor  # [entries]: a class's number, or -1 for none
    groups: Tensor  # uint8 [entries, 16]. For a repulsion image, the digest of its source's name.
    stored: Tensor  # bool [entries], marks the entries that the next two are about
    features: Tensor  # [stored entries, features]
    paths: Tensor  # uint8: each stored entry's path, ended by a zero
    metadata: Metadata

    def fits(self, width: int, calibration_images: int) -> bool:
        count = self.roles.numel()
        stored = int(self.stored.sum())
        return (
            self.roles.shape == self.labels.shape == self.stored.shape == (count,)
            and self.digests.shape == self.groups.shape == (count, DIGEST_SIZE)
            and self.features.shape == (stored, width)
            and int((self.paths == 0).sum()) == stored
            and bool((self.labels < len(self.metadata.classes)).all())
            and int(self.having(CALIBRATES).sum()) == calibration_images
        )

    def unpack(self) -> ImageTable:
        record = self.metadata.training
        assert record is not None
        entries = list(self._entries(record))
        rows: dict[bytes, Row] = {}
        position = 0
        for entry in entries:
            first = rows.get(entry.digest)
            if entry.role == Role.REPULSION:
                continue
            if first is None:
                rows[entry.digest] = entry
            elif first.role in TRAINS and entry.role in TRAINS:
                rows[entry.digest] = replace(first, repeats=(*first.repeats, Repeat(entry.label, position)))
            elif first.role in TRAINS and entry.role == Role.HELD_OUT:  # `calibrate` was given a training image.
                rows[entry.digest] = replace(first, role=Role.CROSS_FITTED)
            elif entry.role == Role.IDLE:
                rows[entry.digest] = replace(first, learnt_by=max(first.learnt_by, entry.learnt_by))
            elif first.role == Role.IDLE:
                rows[entry.digest] = replace(entry, learnt_by=first.learnt_by)
            position += entry.role in TRAINS
        table = ImageTable(rows.values())
        for source in record.repulsion:
            marker = digest_of(source)
            images = [entry for entry in entries if entry.role == Role.REPULSION and entry.group == marker]
            table = table.with_repulsion(source, (replace(image, group=image.digest) for image in images))
        return table

    def _entries(self, record: TrainingRecord) -> Iterator[Row]:
        features = iter(self.features.float().numpy())
        paths = iter(self.paths.numpy().tobytes().split(b"\0"))
        classes = [canonical(name) for name in self.metadata.classes]
        columns = (as_digests(self.digests), self.roles.tolist(), self.labels.tolist(), as_digests(self.groups))
        for digest, number, label, group, is_stored in zip(*columns, self.stored.tolist(), strict=True):
            role = Role(number)
            is_taught = is_stored and role in (*TRAINS, Role.HELD_OUT)
            learnt_by = LearntBy.NOTHING
            if role in (*FITTED, Role.IDLE):
                learnt_by = LearntBy.BACKBONE if record.backbone_saw_images and not is_taught else LearntBy.HEADS
            if role == Role.HELD_OUT and not record.groups:
                group = group_apart(group)
            yield Row(
                digest=digest,
                role=role,
                group=group,
                label=classes[label] if label >= 0 else None,
                path=os.fsdecode(next(paths)) if is_stored else "",
                added_by=AddedBy.TEACH if is_taught else AddedBy.FINETUNE,
                learnt_by=learnt_by,
                features=next(features) if is_stored else None,
                is_stored=is_stored,
            )


def with_all_evidence(tensors: dict[str, Tensor], metadata: Metadata) -> dict[str, Tensor]:
    """Before format 5, the evidence had no doubt and no margin. No novelty of those days weighs them."""
    evidence = tensors.get("calibration.evidence")
    if metadata.format >= 5 or evidence is None:
        return tensors
    widened = torch.cat([evidence[:, :4], evidence.new_zeros(len(evidence), 2), evidence[:, 4:]], dim=1)
    return tensors | {"calibration.evidence": widened}


def pooled_scales(evidence: Evidence) -> Scales:
    """Before format 5, all images shared one scale. Only the patches' mean was by class, with a prior of 3 images."""
    parts = Scales.of(evidence).parts.at(torch.tensor([0]))
    if evidence.patches is None:
        return Scales(parts, None)
    own = evidence.patches.strangeness
    sections = evidence.patches.sections
    counts = torch.bincount(sections, minlength=int(sections.max()) + 2)
    sums = own.new_zeros(len(counts)).index_add_(0, sections, own)
    means = (sums + 3 * own.mean()) / (counts + 3)
    mean_of_others = (own.sum() - own) / (len(own) - 1) if len(own) > 1 else own
    offsets = own - (sums[sections] - own + 3 * mean_of_others) / (counts[sections] + 2)
    deviation = offsets.square().mean().sqrt().clamp_min(LEAST_PATCH_DEVIATION)
    return Scales(parts, Scaling(means[:, None], deviation.expand(len(means), 1)))


def with_head_settings(metadata: Metadata) -> TrainingRecord | None:
    """Formats 1 to 3 have the heads' settings only among the untyped settings of the run."""
    record = metadata.training
    if record is None or record.head_settings is not None:
        return record
    return record.model_copy(update={"head_settings": _head_settings(record, metadata)})


def _head_settings(record: TrainingRecord, metadata: Metadata) -> HeadSettings:
    values: dict[str, Any] = {name: record.settings.get(name) for name in _HEAD_SETTINGS}
    if record.settings.get("mode") == "heads":
        values["epochs"] = record.settings.get("epochs")
    if metadata.format < Manifest.FORMAT:  # They recorded their own defaults as if the user had chosen them.
        if values["repulsion_weight"] == 1 / record.images:
            del values["repulsion_weight"]
        if (values["head_steps"], values["head_lr"]) == _HEAD_TRAINING_OF_FORMAT_2:
            del values["head_steps"], values["head_lr"]
    settings = FinetuneSettings.checked(values)
    heads = metadata.members[0].heads
    method = "map" if heads == 1 else settings.method or "fs-rlle"
    return head_settings_for(settings, method=method, heads=heads, mode="heads")
