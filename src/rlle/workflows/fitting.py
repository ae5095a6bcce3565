"""From settings and features to training runs."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from rlle.config import (
    JOINT_BATCH_SIZE,
    SCRATCH_BATCH_SIZE,
    FinetuneSettings,
)
from rlle.core.heads import Heads
from rlle.core.landmarks import find_landmarks
from rlle.core.prediction import Predictor
from rlle.data.items import digest_of
from rlle.data.split import hold_out
from rlle.errors import RlleError
from rlle.models.checkpoint import Checkpoint
from rlle.models.ensemble import Classifier
from rlle.models.feature_cache import temporary_cache
from rlle.models.features import Extractor, Features
from rlle.models.folding import channels_last
from rlle.models.graft import example_images
from rlle.models.members import join_members
from rlle.models.tables import joined_tables
from rlle.models.tensor_files import fingerprint
from rlle.runtime.device import Compute
from rlle.runtime.events import log
from rlle.runtime.ranks import ranks
from rlle.training.backbone import BackboneRun
from rlle.training.descent import Descent
from rlle.training.feeding import Feed
from rlle.training.heads import fit_heads
from rlle.training.objective import Objective
from rlle.training.plans import joint_plan, scratch_plan
from rlle.training.resuming import Snapshots, set_aside_snapshots, snapshot_path
from rlle.training.schedule import Schedule, head_schedule, member_seed, steps_for
from rlle.training.spectral import spectral_ceiling
from rlle.workflows.starting import untrained_backbone
from rlle.workflows.training_data import TrainingData, labels_of

_LARGE_DROP = 0.1
# Where the backbone has changed, each of these costs one more pass.
_LANDMARK_IMAGES, _LANDMARK_IMAGES_PER_CLASS = 10_000, 20
# What may change between a run and its resumption. Paths may, because the content behind them is compared.
_FREE_ON_RESUME = {
    *("resume", "output", "report", "workers", "device", "novelty", "compile"),
    *("model", "weights", "classes", "data", "val", "repulsion"),
}


@dataclass(frozen=True)
class Fitted:
    checkpoint: Checkpoint
    """Trained, with landmarks, and not yet calibrated."""
    held_out: Features
    """As the model sees them now."""
    seconds: dict[str, float]


class Fitting:
    """Trains one model, member after member."""

    def __init__(
        self, start: Checkpoint, data: TrainingData, settings: FinetuneSettings, compute: Compute, output: Path
    ) -> None:
        self._start, self._data, self._settings, self._compute, self._output = start, data, settings, compute, output
        self._pool = [data.training, *data.repulsion.values()]
        self._labels = labels_of(data.training, start.classifier)
        self._objective = Objective(settings.method, settings.repulsion_weight or 0.0, settings.repulsion_space)
        self._seconds = dict.fromkeys(("backbone", "features", "heads"), 0.0)

    def run(self) -> Fitted:
        if self._settings.mode == "heads":
            return self._run()
        if not self._settings.resume:
            set_aside_snapshots(self._output)
        with temporary_cache():  # Few later commands would want a trained backbone's features of these images.
            return self._run()

    def _run(self) -> Fitted:
        settings, members = self._settings, []
        train = {"heads": self._heads_alone, "joint": self._jointly, "scratch": self._from_scratch}[settings.mode]
        for index in range(settings.members):
            if settings.members > 1:
                log.info("Member %d of %d.", index + 1, settings.members)
            members.append(train(index, member_seed(settings.seed, index)))
        checkpoint = replace(self._start, classifier=join_members(members))
        sample, held_out = _landmark_sample(self._data.training, members[0], settings.seed), self._data.held_out
        if settings.mode != "heads":
            sample, held_out = self._again(checkpoint.classifier, [sample, held_out])
        labels = labels_of(sample, checkpoint.classifier)
        labels = _predicted(checkpoint, sample) if labels is None else labels
        landmarks = find_landmarks(sample.values, labels, len(checkpoint.classifier.classes), settings.seed)
        return Fitted(replace(checkpoint, landmarks=landmarks), held_out, self._seconds)

    def discard_snapshots(self) -> None:
        if self._settings.mode != "heads" and ranks().leads:
            for index in range(self._settings.members):
                snapshot_path(self._output, index).unlink(missing_ok=True)

    def _heads_alone(self, index: int, seed: int) -> Classifier:
        self._fit_heads(self._start.classifier, self._pool, seed)
        return self._start.classifier

    def _jointly(self, index: int, seed: int) -> Classifier:
        classifier, settings, held_out = self._start.classifier, self._settings, self._data.held_out
        if settings.members > 1:
            classifier = copy.deepcopy(classifier)
            classifier.heads = _new_heads(classifier, settings.heads, seed)
        snapshots = self._snapshots(classifier, index)
        self._fit_heads(classifier, self._pool, seed)
        checkpoint = replace(self._start, classifier=classifier)
        frozen = _predicted(checkpoint, held_out)
        schedule = self._schedule(JOINT_BATCH_SIZE, list(map(len, self._pool[1:])), seed)
        run, feed = BackboneRun(classifier, self._objective, schedule, joint_plan, settings, self._compute), self._feed
        with self._timing("backbone"):
            run.run(feed, snapshots)
        (held_out,) = self._again(classifier, [held_out])
        _warn_of_collapse(frozen, _predicted(checkpoint, held_out), labels_of(held_out, classifier))
        return classifier

    def _from_scratch(self, index: int, seed: int) -> Classifier:
        """The paper's two stages: one head with the backbone, then new heads on the frozen result."""
        classifier, settings, device = copy.deepcopy(self._start.classifier), self._settings, self._compute.device
        classifier.backbone, classifier.heads = untrained_backbone(classifier, seed), _new_heads(classifier, 1, seed)
        snapshots, schedule = self._snapshots(classifier, index), self._schedule(SCRATCH_BATCH_SIZE, [], seed)
        example, feed = example_images(classifier.preprocessing.size).to(device), self._feed
        with self._timing("backbone"), spectral_ceiling(channels_last(classifier.backbone.to(device)), example):
            BackboneRun(classifier, Objective("map", 0), schedule, scratch_plan, settings, self._compute).run(
                feed, snapshots
            )
        if settings.method != "map":
            with self._timing("features"):
                pool = self._again(classifier, self._pool)
            classifier.heads = _new_heads(classifier, settings.heads, seed + 1)
            self._fit_heads(classifier, pool, seed)
        return classifier

    def _fit_heads(self, classifier: Classifier, pool: list[Features], seed: int) -> None:
        settings, (images, *repulsion_images) = self._settings, map(len, pool)
        descent = Descent(
            head_schedule(settings, images, repulsion_images, seed), settings.head_lr, settings.weight_decay
        )
        with self._timing("heads"):
            table = joined_tables([features.values for features in pool])
            fit_heads(classifier.heads.to(self._compute.device), table, self._labels, self._objective, descent)
        ranks().copy_leader(classifier.heads)

    def _schedule(self, usual_batch_size: int, repulsion_images: list[int], seed: int) -> Schedule:
        assert self._settings.epochs
        images, size = len(self._data.training), self._settings.batch_size or usual_batch_size
        return Schedule(images, repulsion_images, size, steps_for(self._settings.epochs, images, size), seed)

    @cached_property
    def _feed(self) -> Feed:
        assert self._labels is not None
        pool = self._pool if self._settings.mode == "joint" else self._pool[:1]
        items = [item for features in pool for item in features.items]
        return Feed(items, self._labels, self._start.classifier.preprocessing, self._compute)

    def _again(self, classifier: Classifier, sets: list[Features]) -> list[Features]:
        """Return the sets' features under the new weights."""
        extractor = Extractor(classifier, self._compute)
        fresh = [extractor.extract(features.items, "Features of the trained backbone") for features in sets]
        if extractor.unreadable:
            raise RlleError("Some images changed during training. Restore them, and run again with --resume.")
        return fresh

    def _snapshots(self, classifier: Classifier, index: int) -> Snapshots:
        identity = self._settings.model_dump(exclude=_FREE_ON_RESUME) | {
            "starting weights": fingerprint(classifier.backbone.state_dict()),
            "images": digest_of(*(digest for features in self._pool for digest in features.digests)).hex(),
            "labels": digest_of(*(str(item.label) for item in self._data.training.items)).hex(),
        }
        return Snapshots(snapshot_path(self._output, index), identity, resume=self._settings.resume)

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[stage] += time.monotonic() - started


def _new_heads(classifier: Classifier, count: int, seed: int) -> Heads:
    return Heads(
        classifier.heads.features, len(classifier.classes), count, generator=torch.Generator().manual_seed(seed)
    )


def _predicted(checkpoint: Checkpoint, features: Features) -> Tensor:
    predictor = Predictor(checkpoint.classifier.heads, novelty="total", keeps_layer=checkpoint.keeps_layer)
    return predictor(features.values).labels


def _landmark_sample(training: Features, classifier: Classifier, seed: int) -> Features:
    """Draw the same share of each class, with at least one image of it."""
    wanted = max(_LANDMARK_IMAGES, _LANDMARK_IMAGES_PER_CLASS * len(classifier.classes))
    if len(training) <= wanted:
        return training
    labels = labels_of(training, classifier)
    classes = [0] * len(training) if labels is None else labels.tolist()
    return training.where(~hold_out(training.digests, classes, 1 - wanted / len(training), seed))


def _warn_of_collapse(frozen: Tensor, finetuned: Tensor, labels: Tensor | None) -> None:
    """Too high a rate can ruin the features while the loss stays finite."""
    if labels is None:
        return
    before, after = ((each == labels).double().mean().item() for each in (frozen, finetuned))
    if before - after > _LARGE_DROP:
        log.warning(
            "Finetuning the backbone lowered the held-out accuracy from %.0f%% to %.0f%%. "
            "Lower --backbone-lr, or use --mode heads.",
            *(100 * before, 100 * after),
        )
