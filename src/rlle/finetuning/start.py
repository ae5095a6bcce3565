"""The model that `finetune` starts from: a backbone or a checkpoint, with heads for the classes at hand."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import nn

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.core.heads import Heads, heads_around, heads_from
from rlle.core.kinds import Kind
from rlle.data.names import canonical
from rlle.errors import listing
from rlle.finetuning.plan import Plan
from rlle.finetuning.task import Task
from rlle.models.backbones.scratch_family import NETWORKS
from rlle.models.ensemble import Classifier
from rlle.runtime.events import log
from rlle.settings import FinetuneSettings


def starting_point(settings: FinetuneSettings, task: Task, plan: Plan) -> Checkpoint:
    """Return the model to train, with heads for the task's classes. The task's network gives up its own for that.

    The result has a record and a table of earlier training only if weights from that training remain.
    """
    earlier = task.earlier
    classifier = earlier.classifier
    known = set(map(canonical, classifier.classes))
    wanted = set(task.classes)
    generator = torch.Generator().manual_seed(plan.seed)
    dropped = sorted(known - wanted) if plan.kind.learns_labels else []
    was_digits = earlier.training is not None and earlier.training.data_set == "digits"
    if dropped and (plan.keeps_heads or (earlier.training and not was_digits)):
        advice = " To add to its classes instead, use `rlle teach`." if earlier.training else ""
        log.warning("The model will no longer know the classes that the data lacks: %s.%s", listing(dropped), advice)
    if plan.kind is Kind.KEPT and wanted and known - wanted:
        log.warning(
            "The data has no images of %s, so such images may come out unknown.", listing(sorted(known - wanted))
        )

    if plan.keeps_heads:
        if dropped:
            keep_classes(classifier, wanted)
        if classifier.heads.count != plan.heads:
            classifier.heads = heads_around(*classifier.heads.mean_layer(), plan.heads, generator)
    else:
        if (task.continued or settings.classes) and not plan.new_heads:
            say = log.warning if task.own_head else log.info  # The user's own predictions are about to go.
            say("Starting new heads: the old ones don't know %s.", listing(sorted(wanted - known)))
        elif task.own_head and not plan.new_heads:
            log.info("Starting new heads. To keep your network's predictions, name its outputs with --classes.")
        classifier.heads = Heads(classifier.heads.features, len(task.classes), plan.heads, generator=generator)
        classifier.classes = list(task.classes)

    start = Checkpoint.uncalibrated(classifier, keeps_layer=plan.kind is Kind.KEPT)
    keeps_backbone = earlier.training is not None and earlier.training.backbone_saw_images
    if not plan.keeps_heads and not keeps_backbone:
        return start
    start = replace(start, training=earlier.training, stored_table=earlier.stored_table)
    return start.standing_for(earlier.file)  # A fault in the table is then blamed on that file.


def with_untrained_heads(start: Checkpoint, classes: Sequence[str], count: int, seed: int) -> Checkpoint:
    """Return the same backbone with heads that have seen no image. A pretrained layer that they keep stays."""
    old = start.classifier
    generator = torch.Generator().manual_seed(seed)
    heads: Heads
    if old.origin.architecture.branch:  # They were trained with it, on images that never calibrate.
        heads = copy.deepcopy(old.heads)
    elif start.kind is Kind.KEPT:
        heads = heads_around(*old.heads.mean_layer(), count, generator)
    else:
        heads = Heads(old.heads.features, len(classes), count, generator=generator)
    classifier = Classifier(old.backbone, heads, classes=classes, preprocessing=old.preprocessing, origin=old.origin)
    return Checkpoint.uncalibrated(classifier.eval(), keeps_layer=start.keeps_layer)


def untrained_backbone(like: Classifier, seed: int) -> nn.Module:
    """Return the same small network with this seed's random weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return NETWORKS[like.origin.architecture.name](like.preprocessing.size[0]).eval()


def keep_classes(classifier: Classifier, names: Collection[str]) -> None:
    """Drop the outputs for every other class. The rest stay in the model's order."""
    rows = [row for row, name in enumerate(classifier.classes) if canonical(name) in names]
    classifier.heads = heads_from(classifier.heads.weight[:, rows], classifier.heads.bias[:, rows])
    classifier.classes = [classifier.classes[row] for row in rows]
