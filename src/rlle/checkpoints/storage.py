"""Save a checkpoint as one safetensors file, and load it again."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TypeVar, cast, get_args

import torch
from safetensors import SafetensorError
from torch import Tensor

from rlle import __version__
from rlle.checkpoints.checkpoint import (
    BACKBONE,
    BANK,
    CALIBRATION,
    CLUSTERS,
    HEADS,
    LANDMARKS,
    OUTCOMES,
    PATCH_EVIDENCE,
    Checkpoint,
    LoadedFrom,
)
from rlle.checkpoints.identity import model_id
from rlle.checkpoints.metadata import (
    FORMAT_VERSION,
    Metadata,
    damaged,
    open_checkpoint,
)
from rlle.checkpoints.names import without_paths
from rlle.checkpoints.old_formats import Manifest, pooled_scales, with_all_evidence, with_head_settings
from rlle.checkpoints.packing import PackedTable, StoredTable
from rlle.checkpoints.tensors import bytes_of, checksum, serialised
from rlle.core.calibration import Calibration, LabelCalibration, Outcomes
from rlle.core.clusters import Clusters
from rlle.core.heads import Heads, heads_from
from rlle.core.landmarks import Landmarks
from rlle.core.novelty import FUSIONS, PARTS, Evidence
from rlle.core.patch_bank import PatchBank, PatchLayer
from rlle.core.patch_novelty import PatchEvidence
from rlle.errors import InputError, first_line
from rlle.models.backbones import restore_backbone
from rlle.models.branch import BranchHeads
from rlle.models.ensemble import Classifier
from rlle.models.members import join_members
from rlle.models.origin import Origin
from rlle.runtime.files import write_output
from rlle.settings import Novelty

Part = TypeVar("Part", Clusters, Landmarks, Manifest, Outcomes, PackedTable, PatchBank, PatchEvidence)
Tensors = Mapping[str, Tensor]

_SCORES = ("novelty", "total", "aleatoric", "epistemic")


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """A file that this replaces stays as `NAME.bak`."""
    write_output(path, checkpoint_bytes(checkpoint), backup=True)


def checkpoint_bytes(checkpoint: Checkpoint) -> bytes:
    tensors = checkpoint.tensors
    update = {"format": FORMAT_VERSION, "written_by": f"rlle {__version__}", "checksum": checksum(tensors)}
    return serialised(tensors, without_paths(checkpoint.metadata).model_copy(update=update).stored())


def load_checkpoint(path: Path) -> Checkpoint:
    """Load on the CPU, from this file alone."""
    with open_checkpoint(path, "pt") as (metadata, handle):
        members_differ = len({member.model_dump_json() for member in metadata.members}) > 1
        if members_differ or metadata.novelty not in get_args(Novelty):
            raise InputError(f"{path} was written by {metadata.written_by}, and uses its features. Upgrade rlle.")
        names = handle.keys()
        try:
            tensors = {name: handle.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise damaged(path, f"it is cut short or corrupt ({first_line(error)})") from error
    if metadata.checksum and metadata.checksum != checksum(tensors):
        raise damaged(path, "its tensors don't match their checksum")
    try:
        checkpoint = _assembled(metadata, with_all_evidence(tensors, metadata))
    except InputError as error:
        raise InputError(f"Can't load the checkpoint {path}. {error}") from error
    except KeyError as error:
        raise damaged(path, f"it has no {error}") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise damaged(path, first_line(error)) from error
    identity = metadata.id or model_id(metadata, {name: bytes_of(tensor) for name, tensor in tensors.items()})
    return checkpoint.standing_for(LoadedFrom(path, identity, metadata.written_by, metadata.format))


def _assembled(metadata: Metadata, tensors: Tensors) -> Checkpoint:
    classifier = join_members([_member(metadata, tensors, index) for index in range(len(metadata.members))])
    landmarks = _landmarks(metadata, tensors, classifier.heads)
    stored_table = _stored_table(metadata, tensors)
    record = metadata.calibration
    if record is None and (landmarks or stored_table):
        raise ValueError("it has landmarks and no calibration")
    if record and stored_table and not stored_table.fits(classifier.heads.features, record.images):
        raise ValueError("its list of images doesn't match its description")
    evidence_columns = 0
    if landmarks:
        evidence_columns = len(PARTS) + landmarks.has_examples(classifier.heads.classes)
    if metadata.novelty == "guided" and evidence_columns == len(PARTS):
        raise ValueError("its novelty needs examples, and it has none")
    bank = _bank(metadata, tensors, classifier, stored_table)
    return Checkpoint(
        classifier=classifier,
        novelty=cast(Novelty, metadata.novelty),
        keeps_layer=metadata.keeps_layer,
        landmarks=landmarks,
        clusters=_clusters(tensors, classifier.heads),
        calibration=_calibration(metadata, tensors, evidence_columns, has_bank=bank is not None),
        calibration_precision=record.precision if record else "fp32",
        calibration_data=record.data if record else None,
        training=with_head_settings(metadata),
        stored_table=stored_table,
        history=metadata.history,
        bank=bank,
        handed_on=metadata.handed_on,
    )


def _under(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _part(kind: type[Part], tensors: Tensors, **others: object) -> Part:
    own = {field.name: tensors[field.name] for field in fields(kind) if field.name not in others}
    return kind(**own, **others)  # type: ignore[arg-type]


def _member(metadata: Metadata, tensors: Tensors, index: int) -> Classifier:
    member = metadata.members[index]
    heads = _under(HEADS.format(index), tensors)
    shape = (member.heads, len(metadata.classes), member.features)
    if heads["weight"].shape != shape or heads["bias"].shape != shape[:2]:
        raise ValueError("its heads don't match its description")
    with torch.random.fork_rng(devices=[]):
        own = _under(BACKBONE.format(index), tensors)
        network = restore_backbone(member.architecture, own, metadata.preprocessing.size)
    plain_heads = heads_from(heads["weight"].float().clone(), heads["bias"].float().clone())
    return Classifier(
        network,
        BranchHeads.beside(plain_heads, heads) if member.architecture.branch else plain_heads,
        classes=metadata.classes,
        preprocessing=metadata.preprocessing,
        origin=Origin(requested=member.requested, loaded=member.loaded, architecture=member.architecture),
    ).eval()


def _landmarks(metadata: Metadata, tensors: Tensors, heads: Heads) -> Landmarks | None:
    own = _under(LANDMARKS, tensors)
    if not own and metadata.novelty not in FUSIONS:
        return None
    landmarks = _part(Landmarks, {name: tensor.float() for name, tensor in own.items()})
    if not landmarks.fits(heads.network_layer()[0].shape[1], heads.classes):
        raise ValueError("its landmarks don't match its description")
    return landmarks


def _clusters(tensors: Tensors, heads: Heads) -> Clusters | None:
    own = _under(CLUSTERS, tensors)
    clusters = _part(Clusters, own) if own else None
    if clusters and not clusters.fits(heads.features, heads.classes):
        raise ValueError("its clusters don't match its description")
    return clusters


def _bank(metadata: Metadata, tensors: Tensors, classifier: Classifier, table: StoredTable | None) -> PatchBank | None:
    record = metadata.bank
    if record is None:
        if metadata.novelty == "local":
            raise ValueError("its novelty needs a bank of patches, and it has none")
        return None
    layer = PatchLayer(record.layer, record.rows, record.columns, record.channels)
    own = _under(BANK, tensors)
    bank = _part(PatchBank, own, layer=layer, spreads=own.get("spreads"))
    has_layer = layer.name in dict(classifier.backbone.named_modules())
    has_strangeness = table is None or table.tensors["strangeness"].shape == (len(table.roles), bank.section_count)
    if not (has_layer and has_strangeness and bank.fits(classifier.heads.classes)):
        raise ValueError("its bank of patches doesn't match its description")
    return bank


def _stored_table(metadata: Metadata, tensors: Tensors) -> StoredTable | None:
    packed = _under(PackedTable.PREFIX, tensors)
    manifest = _under(Manifest.PREFIX, tensors)
    if (packed or manifest) and metadata.training is None:
        raise ValueError("it has a list of images and no record of its training")
    if packed:
        optional = ("strangeness", "checked", "labels_only", "has_patches", "patches")
        return _part(PackedTable, packed, **{name: packed.get(name) for name in optional})
    return _part(Manifest, manifest, metadata=metadata) if manifest else None


def _calibration(metadata: Metadata, tensors: Tensors, part_count: int, has_bank: bool) -> Calibration | None:
    record = metadata.calibration
    if record is None:
        return None
    columns = {name: tensor.clone() for name, tensor in _under(CALIBRATION, tensors).items()}
    labelled = (
        _label_calibration(columns, _under(OUTCOMES, tensors), len(metadata.classes)) if record.labelled else None
    )
    parts = columns.pop("evidence") if part_count else None
    has_shapes = all(column.shape == (record.images,) for column in columns.values())
    if not has_shapes or (parts is not None and parts.shape != (record.images, part_count)):
        raise ValueError("its calibration doesn't match its description")
    evidence = None
    if parts is not None:
        patches = _part(PatchEvidence, _under(PATCH_EVIDENCE, tensors)) if has_bank else None
        evidence = Evidence(parts, columns.get("clusters", torch.zeros_like(columns["predicted"])), patches)
    return Calibration(
        scores={name: columns[name] for name in _SCORES},
        predicted=columns["predicted"],
        evidence=evidence,
        temperature=record.temperature,
        labelled=labelled,
        least_confidence=record.least_confidence,
        pooled_scales=pooled_scales(evidence) if evidence and "clusters" not in columns else None,
    )


def _label_calibration(columns: dict[str, Tensor], outcomes: Tensors, classes: int) -> LabelCalibration:
    """Take its tensors out of `columns`. They may have other rows than those of the threshold."""
    nonconformity = columns.pop("nonconformity")
    prevalence = columns.pop("prevalence", None)
    has_rows = nonconformity.ndim == 1 and all(each.shape[:1] == nonconformity.shape for each in outcomes.values())
    is_complete = not outcomes or "p_values" in outcomes or nonconformity.shape == columns["predicted"].shape
    if not (has_rows and is_complete) or (prevalence is not None and prevalence.shape != (classes,)):
        raise ValueError("its calibration doesn't match its description")
    kept = _part(Outcomes, outcomes, p_values=outcomes.get("p_values")) if outcomes else None
    return LabelCalibration(nonconformity, kept, prevalence)
