"""Save and load the one file that holds a model. docs/checkpoint.md has the format."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import cast, get_args

import torch
from torch import Tensor

from rlle import __version__
from rlle.config import Novelty, check_novelty
from rlle.core.calibration import Calibration
from rlle.core.heads import Heads, heads_from
from rlle.core.landmarks import Landmarks
from rlle.core.novelty import PARTS
from rlle.core.prediction import Predictor, plain_novelty
from rlle.errors import InputError, first_line
from rlle.models.backbones import family
from rlle.models.ensemble import Classifier
from rlle.models.members import join_members, members_of
from rlle.models.metadata import (
    METADATA_KEY,
    CalibrationRecord,
    Member,
    Metadata,
    Origin,
    TrainingRecord,
    damaged,
    open_checkpoint,
)
from rlle.models.packing import packed_heads
from rlle.models.tensor_files import write_tensors

_BACKBONE, _HEADS = "members.{}.backbone.", "members.{}.heads."
_LANDMARKS, _CALIBRATION = "members.0.landmarks.", "calibration."
_SCORES = ("novelty", "total", "aleatoric", "epistemic")


@dataclass(frozen=True)
class Checkpoint:
    classifier: Classifier
    novelty: Novelty
    keeps_layer: bool = False
    """Labels come from the heads' mean logits, which are the pretrained layer's."""
    landmarks: Landmarks | None = None
    calibration: Calibration | None = None
    calibration_precision: str = "fp32"
    calibration_data: str | None = None
    training: TrainingRecord | None = None

    @classmethod
    def uncalibrated(cls, classifier: Classifier, *, keeps_layer: bool = False) -> "Checkpoint":
        return cls(classifier, plain_novelty(classifier.heads.count), keeps_layer)

    def with_novelty(self, novelty: Novelty) -> "Checkpoint":
        """Base the verdicts on another score, with the same calibration images."""
        check_novelty(novelty, self.classifier.heads.count)
        if novelty == "fused" and self.landmarks is None:
            raise InputError("--novelty fused needs what `rlle finetune` keeps of the training images. Run that first.")
        return replace(self, novelty=novelty, calibration=self.calibration and self.calibration.by(novelty))

    @cached_property
    def predict(self) -> Predictor:
        """Use this only once the heads are trained, and on their device."""
        return Predictor(
            self.classifier.heads,
            novelty=self.novelty,
            keeps_layer=self.keeps_layer,
            landmarks=self.landmarks,
            scaling=self.calibration.scaling if self.calibration else None,
            faster_heads=packed_heads(self.classifier.heads),
        )

    @property
    def metadata(self) -> Metadata:
        classifier, calibration = self.classifier, self.calibration
        members = [
            Member(
                **dict(classifier.origin),
                heads=heads.count,
                features=heads.features,
                backbone_parameters=sum(parameter.numel() for parameter in backbone.parameters()),
            )
            for backbone, heads in members_of(classifier)
        ]
        # The oldest format that can say it all, so that older releases open whatever they can.
        needs_2 = classifier.origin.architecture.library == "scratch" or classifier.preprocessing.resolution
        record = None
        if calibration is not None:
            record = CalibrationRecord(
                images=len(calibration),
                labelled=calibration.nonconformity is not None,
                temperature=calibration.temperature,
                precision=self.calibration_precision,
                data=self.calibration_data,
            )
        return Metadata(
            written_by=f"rlle {__version__}",
            format=2 if needs_2 else 1,
            members=tuple(members),
            preprocessing=classifier.preprocessing,
            classes=tuple(classifier.classes),
            keeps_layer=self.keeps_layer,
            novelty=self.novelty,
            calibration=record,
            training=self.training,
        )


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    classifier = checkpoint.classifier
    groups: dict[str, dict[str, Tensor]] = {}
    for index, (backbone, heads) in enumerate(members_of(classifier)):
        groups[_BACKBONE.format(index)] = family(classifier.origin.architecture.library).tensors(backbone)
        groups[_HEADS.format(index)] = heads.state_dict()
    if (calibration := checkpoint.calibration) is not None:
        kept = {name: getattr(calibration, name) for name in ("predicted", "nonconformity", "evidence")}
        groups[_CALIBRATION] = calibration.scores | {name: each for name, each in kept.items() if each is not None}
    if checkpoint.landmarks:
        groups[_LANDMARKS] = vars(checkpoint.landmarks)
    tensors = {prefix + name: tensor for prefix, group in groups.items() for name, tensor in group.items()}
    write_tensors(path, tensors, {METADATA_KEY: checkpoint.metadata.to_json()}, backup=True)


def load_checkpoint(path: Path) -> Checkpoint:
    """Load on the CPU, from this file alone."""
    with open_checkpoint(path, "pt") as (metadata, handle):
        if len({member.model_dump_json() for member in metadata.members}) > 1 or metadata.novelty not in get_args(
            Novelty
        ):
            raise InputError(f"{path} was written by {metadata.written_by}, and uses its features. Upgrade rlle.")
        names = handle.keys()
        tensors = {name: handle.get_tensor(name) for name in names}

    def under(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    landmarks, calibration = under(_LANDMARKS), under(_CALIBRATION)
    try:
        groups = (
            (under(_BACKBONE.format(index)), under(_HEADS.format(index))) for index in range(len(metadata.members))
        )
        classifier = join_members([_classifier(metadata, *group) for group in groups])
        record = metadata.calibration
        fused = bool(landmarks) or metadata.novelty == "fused"
        if fused and not record:
            raise ValueError("it has landmarks and no calibration")
        return Checkpoint(
            classifier,
            cast(Novelty, metadata.novelty),
            metadata.keeps_layer,
            _landmarks(landmarks, classifier.heads) if fused else None,
            _calibration(record, calibration, fused) if record else None,
            record.precision if record else "fp32",
            record.data if record else None,
            metadata.training,
        )
    except InputError as error:
        raise InputError(f"Can't load the checkpoint {path}. {error}") from error
    except KeyError as error:
        raise damaged(path, f"it has no {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise damaged(path, first_line(error)) from error


def _classifier(metadata: Metadata, backbone: dict[str, Tensor], heads: dict[str, Tensor]) -> Classifier:
    member = metadata.members[0]
    shape = (member.heads, len(metadata.classes), member.features)
    if heads["weight"].shape != shape or heads["bias"].shape != shape[:2]:
        raise ValueError("its heads don't match its description")
    with torch.random.fork_rng(devices=[]):
        network = family(member.architecture.library).restore(member.architecture, backbone)
    return Classifier(
        network,
        heads_from(heads["weight"].float().clone(), heads["bias"].float().clone()),
        classes=metadata.classes,
        preprocessing=metadata.preprocessing,
        origin=Origin(requested=member.requested, loaded=member.loaded, architecture=member.architecture),
    ).eval()


def _landmarks(tensors: dict[str, Tensor], heads: Heads) -> Landmarks:
    landmarks = Landmarks(*(tensors[field.name].float().clone() for field in fields(Landmarks)))
    if not landmarks.fits(heads.features, heads.classes):
        raise ValueError("its landmarks don't match its description")
    return landmarks


def _calibration(record: CalibrationRecord, tensors: dict[str, Tensor], fused: bool) -> Calibration:
    evidence = tensors.pop("evidence").clone() if fused else None
    if any(tensor.shape != (record.images,) for tensor in tensors.values()) or (
        evidence is not None and evidence.shape != (record.images, len(PARTS))
    ):
        raise ValueError("its calibration doesn't match its description")
    scores = {name: tensors[name].clone() for name in _SCORES}
    nonconformity = tensors["nonconformity"].clone() if record.labelled else None
    return Calibration(record.temperature, scores, tensors["predicted"].clone(), nonconformity, evidence)
