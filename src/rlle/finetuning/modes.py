"""One function for each `--mode`. Those that train a backbone end with its new features in the table."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from rlle.checkpoints.head_settings import HeadTraining
from rlle.checkpoints.packing import features_fit, is_findable
from rlle.checkpoints.table import ImageTable, LearntBy, Role, Row
from rlle.checkpoints.tensors import fingerprint
from rlle.core.heads import Heads
from rlle.core.prediction import Predictor
from rlle.data.items import digest_of
from rlle.errors import RlleError
from rlle.finetuning.fit import landmark_sample, with_less_repulsion
from rlle.finetuning.leaks import Ready
from rlle.finetuning.plan import Plan
from rlle.finetuning.pool import Pool, train_heads
from rlle.finetuning.rows import features_of, labels_of
from rlle.finetuning.start import untrained_backbone
from rlle.finetuning.training.backbone import BackboneTrainer
from rlle.finetuning.training.batches import BatchLoader
from rlle.finetuning.training.objective import BranchObjective, Objective
from rlle.finetuning.training.resuming import Snapshots, set_aside_snapshots, snapshot_path
from rlle.finetuning.training.schedule import PoolSizes, backbone_schedule, member_seed
from rlle.finetuning.training.spectral import spectral_normalisation
from rlle.inference.cpu.folding import laid_out
from rlle.inference.extractor import Extractor
from rlle.inference.feature_cache import temporary_cache
from rlle.models.branch import with_branch
from rlle.models.ensemble import Classifier
from rlle.models.graft import example_images
from rlle.models.members import join_members
from rlle.runtime.events import log
from rlle.settings import FinetuneSettings, Mode
from rlle.settings.fields import Trait

_SLIGHT_DROP, _LARGE_DROP = 0.005, 0.1
# A branch that learnt well agrees far more often, even among a thousand classes.
_LEAST_AGREEMENT = 0.5


@dataclass(frozen=True)
class TrainedNetwork:
    classifier: Classifier
    table: ImageTable
    head_training: HeadTraining | None
    seconds: dict[str, float]
    """By stage."""
    mode: Mode
    """What was trained in the end. It is `heads` where the planned mode did harm, and was undone."""
    heads_are_final: bool = True


def _frozen(plan: Plan, ready: Ready) -> TrainedNetwork:
    """Leave the network as it is. Its heads are fitted together with those of the calibration's folds."""
    earlier = ready.model.training
    head_training = earlier.head_training if earlier else None
    return TrainedNetwork(ready.model.classifier, ready.table, head_training, {}, "heads", heads_are_final=False)


def _joint(plan: Plan, ready: Ready) -> TrainedNetwork:
    trainer = _MemberTrainer(plan, ready)
    trained = _each_member(plan, ready, trainer, trainer.jointly)
    return replace(trained, table=ready.table, mode="heads") if trainer.undid_joint else trained


def _branch(plan: Plan, ready: Ready) -> TrainedNetwork:
    """Train a copy of the last stage with the heads. The network itself stays as it is."""
    trainer = _MemberTrainer(plan, ready)
    branched = replace(ready.model, classifier=with_branch(ready.model.classifier, plan.stage, plan.seed))
    trained = _each_member(plan, replace(ready, model=branched), trainer, trainer.as_branch)
    agreement = _agreement(trained.classifier, trained.table.having(Role.HELD_OUT))
    if agreement >= _LEAST_AGREEMENT:
        return trained
    finding = f"The branch agrees with the network on only {agreement:.0%} of the held-out images"
    if not plan.may_fall_back:
        log.warning("%s. Lower --backbone-lr.", finding)
        return trained
    log.info("%s, so it is dropped, and only the heads train.", finding)
    repulsion = [row for row in ready.table if row.features is None and row.item]
    return _frozen(plan, replace(ready, table=ready.table.put(_with_features(repulsion, ready.model.classifier, plan))))


def _scratch(plan: Plan, ready: Ready) -> TrainedNetwork:
    trainer = _MemberTrainer(plan, ready)
    return _each_member(plan, ready, trainer, trainer.from_scratch)


MODES: dict[Mode, Callable[[Plan, Ready], TrainedNetwork]] = {
    "heads": _frozen,
    "branch": _branch,
    "joint": _joint,
    "scratch": _scratch,
}


def _each_member(
    plan: Plan, ready: Ready, trainer: "_MemberTrainer", train: Callable[[Classifier, int], None]
) -> TrainedNetwork:
    """`train` takes a member and its number. The members are then joined."""
    if not plan.resume:
        set_aside_snapshots(plan.output)
    start = ready.model
    table = ready.table
    is_ensemble = plan.members > 1
    # Only a single network's features are wanted again: a deep ensemble can't be taught or continued.
    with temporary_cache() if is_ensemble else nullcontext():
        members = []
        for index in range(plan.members):
            if is_ensemble:
                log.info("Member %d of %d.", index + 1, plan.members)
            member = copy.deepcopy(start.classifier) if is_ensemble else start.classifier
            train(member, index)
            members.append(member)
        classifier = join_members(members)
        kept = table.without(table.having(Role.REPULSION)) if is_ensemble else with_less_repulsion(table)
        kept = _with_new_features(kept, _rows_to_keep(kept, classifier, plan.seed), classifier, plan)
    return TrainedNetwork(
        classifier, kept.after_training(LearntBy.BACKBONE), trainer.head_training, trainer.seconds, plan.mode
    )


class _MemberTrainer:
    """Holds what the members share: the images, and the account of time and training."""

    def __init__(self, plan: Plan, ready: Ready) -> None:
        start = ready.model
        self.seconds: dict[str, float] = defaultdict(float)
        self.head_training = start.training.head_training if start.training else None
        self.undid_joint = False
        self._plan = plan
        self._table = ready.table
        self._head_settings = ready.head_settings
        self._preprocessing = start.classifier.preprocessing
        self._pool = Pool.of(ready.table, plan.head_settings)
        self._objective = self._pool.objective(plan.head_settings)
        self._labels = labels_of(self._pool.training, start.classifier.classes)

    def jointly(self, classifier: Classifier, index: int) -> None:
        """Fit the heads on the frozen backbone, and then finetune both together."""
        plan = self._plan
        seed = member_seed(plan.seed, index)
        if plan.members > 1:
            classifier.heads = _new_heads(classifier, plan.heads, seed)
        snapshots = self._snapshots(classifier, index)
        self._train_heads(classifier, self._pool, seed)
        held_out = self._table.having(Role.HELD_OUT)
        frozen_accuracy = _accuracy(classifier, held_out)
        may_undo = plan.may_fall_back and plan.members == 1
        first_stage = {name: each.to("cpu", copy=True) for name, each in classifier.state_dict().items() if may_undo}
        schedule = backbone_schedule(plan, self._pool.sizes, seed)
        loader = self._loader
        with self._timing("backbone"):
            BackboneTrainer(classifier, self._objective, schedule, plan).run(loader, snapshots)
        accuracy = _accuracy(classifier, _with_features(held_out, classifier, plan))
        finding = f"Finetuning the backbone lowered the held-out accuracy from {frozen_accuracy:.1%} to {accuracy:.1%}"
        if may_undo and frozen_accuracy - accuracy > _SLIGHT_DROP:
            log.info("%s, so the frozen backbone stays, as in --mode heads.", finding)
            classifier.load_state_dict(first_stage)
            self.undid_joint = True
        elif frozen_accuracy - accuracy > _LARGE_DROP:  # The features can be ruined while the loss stays finite.
            log.warning("%s. Lower --backbone-lr, or use --mode heads.", finding)

    def as_branch(self, classifier: Classifier, index: int) -> None:
        plan = self._plan
        snapshots = self._snapshots(classifier, index)
        schedule = backbone_schedule(plan, self._pool.sizes, plan.seed)
        loader = self._loader
        with self._timing("backbone"):
            BackboneTrainer(classifier, BranchObjective(**vars(self._objective)), schedule, plan).run(loader, snapshots)

    def from_scratch(self, classifier: Classifier, index: int) -> None:
        """The paper's two stages: train the backbone with one head, and then new heads on the frozen result."""
        plan = self._plan
        seed = member_seed(plan.seed, index)
        classifier.backbone = untrained_backbone(classifier, seed)
        classifier.heads = _new_heads(classifier, 1, seed)
        snapshots = self._snapshots(classifier, index)
        schedule = backbone_schedule(plan, PoolSizes(len(self._pool.training)), seed)
        backbone = laid_out(classifier.backbone.to(plan.compute.device))
        example = example_images(self._preprocessing.size).to(plan.compute.device)
        loader = self._loader
        with self._timing("backbone"), spectral_normalisation(backbone, example):
            BackboneTrainer(classifier, Objective("map", 0), schedule, plan).run(loader, snapshots)
        if plan.method == "map":
            return
        with self._timing("features"):
            table = _with_new_features(self._table, self._pool.rows, classifier, plan)
        classifier.heads = _new_heads(classifier, plan.heads, seed + 1)
        self._train_heads(classifier, Pool.of(table, plan.head_settings), seed)

    def _train_heads(self, classifier: Classifier, pool: Pool, seed: int) -> None:
        settings = self._head_settings.unexposed().model_copy(update={"seed": seed})
        with self._timing("heads"):
            trained = train_heads(classifier.heads, pool, self._labels, settings, self._plan.compute.device, {})
        self.head_training = trained.training.after(self.head_training)

    @cached_property
    def _loader(self) -> BatchLoader:
        rows = self._pool.training if self._plan.mode == "scratch" else self._pool.rows
        # A branch reads no labels, and its images may have none.
        labels = torch.zeros(len(self._pool.training), dtype=torch.long) if self._labels is None else self._labels
        return BatchLoader([row.as_item() for row in rows], labels, self._preprocessing, self._plan.compute)

    def _snapshots(self, classifier: Classifier, index: int) -> Snapshots:
        free = FinetuneSettings.names_with(Trait.MAY_CHANGE)
        identity = {name: value for name, value in self._plan.recorded_settings.items() if name not in free}
        identity["repulsion_weight"] = self._objective.weight
        identity["starting weights"] = fingerprint(classifier.backbone.state_dict())
        identity["images"] = digest_of(*(row.digest for row in self._pool.rows)).hex()
        identity["labels"] = digest_of(*(str(row.label) for row in self._pool.training)).hex()
        return Snapshots(snapshot_path(self._plan.output, index), identity, resume=self._plan.resume)

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[stage] += time.monotonic() - started


def _rows_to_keep(table: ImageTable, classifier: Classifier, seed: int) -> list[Row]:
    """Return the rows whose features the checkpoint, its landmarks or its calibration need. Each costs a pass."""
    at_hand = [row for row in table if row.item]
    if features_fit(len(table), classifier.heads.features):
        return at_hand
    sample = {row.digest for row in landmark_sample(table.training_samples, classifier.classes, seed)}
    return [row for row in at_hand if row.digest in sample or row.role == Role.HELD_OUT or not is_findable(row)]


def _with_new_features(table: ImageTable, rows: Sequence[Row], classifier: Classifier, plan: Plan) -> ImageTable:
    """Give these rows their features under the classifier's new weights, and the others none."""
    features = {row.digest: row.features for row in _with_features(rows, classifier, plan)}
    return table.put(replace(row, features=features.get(row.digest)) for row in table)


def _with_features(rows: Sequence[Row], classifier: Classifier, plan: Plan) -> list[Row]:
    extractor = Extractor(classifier, plan.compute)
    images = extractor.extract([row.as_item() for row in rows], "Features of the trained backbone")
    if images.digests != [row.digest for row in rows]:
        raise RlleError("Some images changed during training. Restore them, and run again with --resume.")
    return [replace(row, features=features) for row, features in zip(rows, images.values.numpy(), strict=True)]


def _new_heads(classifier: Classifier, count: int, seed: int) -> Heads:
    generator = torch.Generator().manual_seed(seed)
    return Heads(classifier.heads.features, len(classifier.classes), count, generator=generator)


def _accuracy(classifier: Classifier, rows: Sequence[Row]) -> float:
    labels = labels_of(rows, classifier.classes)
    if labels is None:
        return math.nan
    prediction = Predictor(classifier.heads, novelty="total")(features_of(rows, classifier.heads.features))
    return (prediction.labels == labels).double().mean().item()


def _agreement(classifier: Classifier, rows: Sequence[Row]) -> float:
    """Return the share of the images to which a branch's heads give the network's own label."""
    features = features_of(rows, classifier.heads.features)
    own, theirs = (Predictor(classifier.heads, novelty="total", keeps_layer=keeps)(features) for keeps in (True, False))
    return (own.labels == theirs.labels).double().mean().item()
