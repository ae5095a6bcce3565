"""A model in memory: its network, its calibration, its table of images, and the record of how it came to be."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from rlle import __version__
from rlle.checkpoints.identity import model_id
from rlle.checkpoints.metadata import (
    FORMAT_VERSION,
    BankRecord,
    CalibrationRecord,
    Member,
    Metadata,
    Step,
    TrainingRecord,
    damaged,
)
from rlle.checkpoints.names import without_paths
from rlle.checkpoints.packing import StoredTable, pack
from rlle.checkpoints.table import ImageTable, Role
from rlle.checkpoints.tensors import bytes_of
from rlle.core.calibration import Calibration
from rlle.core.clusters import Clusters
from rlle.core.kinds import Kind
from rlle.core.landmarks import Landmarks
from rlle.core.patch_bank import PatchBank
from rlle.core.prediction import Predictor, check_novelty, plain_novelty
from rlle.errors import InputError, first_line
from rlle.models.backbones import backbone_tensors
from rlle.models.ensemble import Classifier
from rlle.models.members import members_of
from rlle.settings import Novelty

# What the names of each part's tensors start with. The first two take the member's number.
BACKBONE = "members.{}.backbone."
HEADS = "members.{}.heads."
LANDMARKS = "members.0.landmarks."
CLUSTERS = "members.0.clusters."
BANK = "members.0.bank."
CALIBRATION = "calibration."
PATCH_EVIDENCE = "calibration.patches."
OUTCOMES = "outcomes."


@dataclass(frozen=True)
class LoadedFrom:
    path: Path
    id: str
    written_by: str
    format: int


@dataclass(frozen=True)
class Checkpoint:
    classifier: Classifier
    novelty: Novelty
    keeps_layer: bool = False
    """Labels come from the network's own last layer, which is the heads' mean unless they sit on a branch."""
    landmarks: Landmarks | None = None
    clusters: Clusters | None = None
    calibration: Calibration | None = None
    calibration_precision: str = "fp32"
    calibration_data: str | None = None
    training: TrainingRecord | None = None
    stored_table: StoredTable | None = None
    history: tuple[Step, ...] = ()
    bank: PatchBank | None = None
    handed_on: bool = False
    file: LoadedFrom | None = field(default=None, init=False)
    """Not an argument, so that `replace` resets it: a changed model has its own id, and is this version's."""

    @classmethod
    def uncalibrated(cls, classifier: Classifier, *, keeps_layer: bool = False) -> "Checkpoint":
        has_branch = bool(classifier.origin.architecture.branch)
        return cls(classifier, plain_novelty(classifier.heads.count), keeps_layer or has_branch)

    def standing_for(self, file: LoadedFrom | None) -> "Checkpoint":
        copy = replace(self)
        object.__setattr__(copy, "file", file)
        return copy

    def with_novelty(self, novelty: Novelty) -> "Checkpoint":
        """Base the verdicts on another score, with the same calibration images."""
        if novelty == self.novelty:
            return self
        check_novelty(novelty, self.classifier.heads.count, self.kind)
        if novelty == "local" and self.bank is None:
            raise InputError("--novelty local needs a bank of patches. Make one with `rlle finetune --novelty local`.")
        if novelty in ("fused", "trained") and self.landmarks is None:
            raise InputError(
                f"--novelty {novelty} needs what `rlle finetune` keeps of the training images. Run that first."
            )
        if novelty == "trained" and self.calibration and not self.calibration.has_measured("margin"):
            raise InputError("--novelty trained needs more than this model's calibration kept. Run `rlle calibrate`.")
        if novelty == "guided" and not self.has_examples:
            raise InputError("--novelty guided needs examples of unknowns. Give some with `rlle teach --unknown SRC`.")
        calibration = self.calibration and self.calibration.by(novelty)
        return replace(self, novelty=novelty, calibration=calibration).standing_for(self.file)

    def with_table(self, table: ImageTable) -> "Checkpoint":
        return replace(self, stored_table=pack(table, self.classifier.heads.features))

    def with_step(self, step: Step) -> "Checkpoint":
        return replace(self, history=(*self.history, step))

    @cached_property
    def table(self) -> ImageTable | None:
        """None for formats 1 and 2, for a model to hand on, and for one that rlle has not trained."""
        if self.stored_table is None:
            return None
        try:
            return self.stored_table.unpack()
        except (IndexError, TypeError, ValueError) as error:
            if self.file is None:
                raise
            raise damaged(self.file.path, f"its table of images can't be read ({first_line(error)})") from error

    @cached_property
    def id(self) -> str:
        if self.file:
            return self.file.id
        return model_id(self._description, {name: bytes_of(tensor) for name, tensor in self.tensors.items()})

    @property
    def kind(self) -> Kind:
        return Kind.of(len(self.classifier.classes), keeps_layer=self.keeps_layer)

    @property
    def sees_patches(self) -> bool:
        """Whether its novelty compares an image's patches with its bank, which also gives heat maps."""
        return self.novelty == "local"

    @property
    def has_examples(self) -> bool:
        return self.landmarks is not None and self.landmarks.has_examples(len(self.classifier.classes))

    @cached_property
    def predict(self) -> Predictor:
        """Maps features to a prediction. It is built on first use, so the heads must be final and on their device."""
        return Predictor(
            self.classifier.heads,
            novelty=self.novelty,
            keeps_layer=self.keeps_layer,
            landmarks=self.landmarks,
            clusters=self.clusters,
            scales=self.calibration.scales if self.calibration else None,
            bank=self.bank,
        )

    @cached_property
    def classify(self) -> Predictor:
        """Like `predict`, for callers that want no novelty. Even a `local` model then needs the features alone."""
        return Predictor(self.classifier.heads, novelty="total", keeps_layer=self.keeps_layer)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, by its name in the file."""
        parts: dict[str, Mapping[str, Tensor | None]] = {}
        for index, (backbone, heads) in enumerate(members_of(self.classifier)):
            parts[BACKBONE.format(index)] = backbone_tensors(self.classifier.origin.architecture, backbone)
            parts[HEADS.format(index)] = heads.state_dict()
        if self.landmarks:
            parts[LANDMARKS] = vars(self.landmarks)
        if self.clusters:
            parts[CLUSTERS] = vars(self.clusters)
        if self.bank:
            parts[BANK] = self.bank.tensors
        if self.calibration is not None:
            parts |= _tensors_of(self.calibration)
        if self.stored_table:
            parts[self.stored_table.PREFIX] = self.stored_table.tensors
        named = ((prefix + name, tensor) for prefix, part in parts.items() for name, tensor in part.items())
        return {name: tensor for name, tensor in named if tensor is not None}

    @property
    def metadata(self) -> Metadata:
        return self._description.model_copy(update={"id": self.id})

    @property
    def _description(self) -> Metadata:
        classifier = self.classifier
        members = [
            Member(
                **dict(classifier.origin),
                heads=heads.count,
                features=heads.weight.shape[2],
                backbone_parameters=sum(parameter.numel() for parameter in backbone.parameters()),
            )
            for backbone, heads in members_of(classifier)
        ]
        metadata = Metadata(
            written_by=self.file.written_by if self.file else f"rlle {__version__}",
            format=self.file.format if self.file else FORMAT_VERSION,
            members=tuple(members),
            preprocessing=classifier.preprocessing,
            classes=tuple(classifier.classes),
            keeps_layer=self.keeps_layer,
            novelty=self.novelty,
            calibration=self._calibration_record,
            training=self.training,
            history=self.history,
            feature_bytes=self.stored_table.features.nbytes if self.stored_table else 0,
            bank=self._bank_record,
            handed_on=self.handed_on,
        )
        return metadata if self.file else without_paths(metadata)

    @property
    def _bank_record(self) -> BankRecord | None:
        if self.bank is None:
            return None
        layer = self.bank.layer
        return BankRecord(layer=layer.name, rows=layer.rows, columns=layer.columns, channels=layer.channels)

    @property
    def _calibration_record(self) -> CalibrationRecord | None:
        if self.calibration is None:
            return None
        return CalibrationRecord(
            images=len(self.calibration),
            labelled=self.calibration.labelled is not None,
            temperature=self.calibration.temperature,
            precision=self.calibration_precision,
            data=self.calibration_data,
            out_of_fold=self._is_out_of_fold,
            least_confidence=self.calibration.least_confidence,
        )

    @property
    def is_only_attached(self) -> bool:
        """Its heads are as `attach` made them. One with a branch and no record came through `rlle.save`."""
        return self.kind is Kind.KEPT and self.training is None and not self.classifier.origin.architecture.branch

    @property
    def _is_out_of_fold(self) -> bool:
        """After `calibrate`, the user's images set the threshold."""
        if self.stored_table is None or (self.history and self.history[-1].command == "calibrate"):
            return False
        return bool(self.stored_table.having([Role.CROSS_FITTED]).any())


def _tensors_of(calibration: Calibration) -> dict[str, Mapping[str, Tensor | None]]:
    evidence = calibration.evidence
    labelled = calibration.labelled
    columns = {
        "predicted": calibration.predicted,
        "evidence": evidence.parts if evidence else None,
        "clusters": evidence.clusters if evidence and not calibration.pooled_scales else None,
        "nonconformity": labelled.nonconformity if labelled else None,
        "prevalence": labelled.prevalence if labelled else None,
    }
    return {
        CALIBRATION: calibration.scores | columns,
        OUTCOMES: vars(calibration.outcomes) if calibration.outcomes else {},
        PATCH_EVIDENCE: vars(evidence.patches) if evidence and evidence.patches else {},
    }
