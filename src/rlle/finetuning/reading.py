"""How `finetune` reads its images: with their features where a mode needs them, and in a precision that suits them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.table import Role
from rlle.core.clusters import is_steady
from rlle.data.items import Item
from rlle.data.labels import EXAMPLE
from rlle.data.names import canonical
from rlle.data.reading import ImageReader, Images, digests_of
from rlle.finetuning.filling import Read
from rlle.finetuning.patches import keeping_patches
from rlle.finetuning.plan import Plan
from rlle.finetuning.replacing import Answers
from rlle.finetuning.rows import features_of, rows_for, strata_of
from rlle.finetuning.task import Task
from rlle.inference.extractor import Extractor
from rlle.inference.features import Features
from rlle.runtime.events import log


@dataclass(frozen=True)
class Reading:
    read: Read
    read_repulsion: Read
    reader: ImageReader
    """It knows which images were left out."""


def read_training_images(start: Checkpoint, task: Task, plan: Plan) -> tuple[Plan, Reading, Images]:
    """Read them, and again in float32 if they turn out to differ by little more than half precision's rounding."""
    reading = _reading(Extractor(start.classifier, plan.compute), task, plan)
    training = reading.read(task.items.training, "Training images").require_any(task.items.name)
    exact = plan.compute.in_float32()
    if exact == plan.compute or not isinstance(training, Features):
        return plan, reading, training
    distinct = training.without_repeats()
    labels = torch.tensor(strata_of(list(rows_for(distinct, Role.TRAINING)), start.classifier.classes))
    if not is_steady(distinct.values, labels):
        return plan, reading, training
    log.info(
        "The images are so alike that %s's rounding would matter, so this model runs in fp32.", plan.compute.precision
    )
    plan = plan.model_copy(
        update={"compute": exact, "recorded_settings": plan.recorded_settings | {"precision": "fp32"}}
    )
    reading = _reading(Extractor(start.classifier, exact, None, reading.reader), task, plan)
    return plan, reading, reading.read(task.items.training, "Training images")


def answers_of(task: Task, workers: int) -> Answers:
    """Return what the run's images are labelled as."""
    labels = {item: item.label and canonical(item.label) for item in (*task.items.calibration, *task.items.training)}
    labels |= dict.fromkeys(task.items.examples, EXAMPLE)
    at_hand = [item for item in labels if item not in task.lost]
    digests = dict(zip(at_hand, digests_of(at_hand, workers, task.items.name), strict=True))
    digests |= {item: row.digest for item, row in task.lost.items()}
    return {digest: labels[item] for item, digest in digests.items() if isinstance(digest, bytes)}


def _reading(extractor: Extractor, task: Task, plan: Plan) -> Reading:
    """Features that would go unused are spared."""
    without_features = extractor.reader.readable
    if plan.mode == "scratch":  # The backbone is still random.
        return Reading(without_features, without_features, extractor.reader)
    if plan.mode == "branch":  # Its heads never train on the frozen network.
        return Reading(extractor.extract, without_features, extractor.reader)
    keeps_patches = plan.mode == "heads" and plan.needs_bank
    patches = keeping_patches(extractor) if keeps_patches else None

    def read(items: Sequence[Item], title: str) -> Features:
        extract = patches if patches and items is not task.items.examples else extractor.extract
        images = extract([item for item in items if item not in task.lost], title)
        lost = [item for item in items if item in task.lost]
        if not lost:
            return images
        assert task.past is not None
        rows = [task.lost[item] for item in lost]
        heads = task.past.model.classifier.heads
        stored = heads.network_features(features_of(rows, heads.features))
        return images + Features(lost, [row.digest for row in rows], stored)

    return Reading(read, extractor.extract, extractor.reader)
