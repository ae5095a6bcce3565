"""From settings and features to training runs."""

from pathlib import Path

import torch

from rlle.config import HEAD_EPOCHS, JOINT_BATCH_SIZE, JOINT_EPOCHS, FinetuneSettings
from rlle.data.items import digest_of
from rlle.models.ensemble import Classifier
from rlle.models.tensor_files import fingerprint
from rlle.runtime.device import Compute
from rlle.runtime.events import log
from rlle.training.heads import BATCH_SIZE, fit_heads
from rlle.training.joint import JointRun
from rlle.training.objective import Objective
from rlle.training.resuming import Snapshots
from rlle.training.schedule import Schedule, steps_for
from rlle.workflows.training_data import TrainingData, labels_of

_FEW_STEPS = 300
# What may change between a run and its resumption. Paths may, because the content behind them is compared.
_FREE_ON_RESUME = {
    *("resume", "output", "report", "workers", "device"),
    *("model", "weights", "classes", "data", "val", "repulsion"),
}


def fit(classifier: Classifier, data: TrainingData, settings: FinetuneSettings, compute: Compute, output: Path) -> None:
    """Fit the heads on features. In joint mode, then finetune everything on the images."""
    pool = [data.training, *data.repulsion.values()]
    images, *repulsion_images = map(len, pool)
    labels = labels_of(data.training, classifier)
    objective = Objective(settings.method, settings.repulsion_weight or 0.0, settings.repulsion_space)

    snapshots = None
    if settings.mode == "joint":
        identity = settings.model_dump(exclude=_FREE_ON_RESUME) | {
            "starting weights": fingerprint(classifier.backbone.state_dict()),
            "images": digest_of(*(digest for features in pool for digest in features.digests)).hex(),
            "labels": digest_of(*(str(item.label) for item in data.training.items)).hex(),
        }
        snapshots = Snapshots(output, identity, resume=settings.resume)

    if not (snapshots and snapshots.resuming):
        fit_heads(
            classifier.heads.to(compute.device),
            torch.cat([features.values for features in pool]),
            labels,
            objective,
            Schedule(images, repulsion_images, BATCH_SIZE, _head_steps(settings, images), settings.seed),
            learning_rate=settings.head_lr,
            weight_decay=settings.weight_decay,
        )
    if snapshots and labels is not None:
        batch_size = settings.batch_size or JOINT_BATCH_SIZE
        steps = steps_for(settings.epochs or JOINT_EPOCHS, images, batch_size)
        schedule = Schedule(images, repulsion_images, batch_size, steps, settings.seed)
        items = [item for features in pool for item in features.items]
        JointRun(classifier, objective, schedule, settings, compute).run(items, labels, snapshots)


def _head_steps(settings: FinetuneSettings, images: int) -> int:
    if settings.mode == "joint" or not settings.epochs:
        # Small data needs a number of steps, not of epochs.
        return max(settings.head_steps, steps_for(HEAD_EPOCHS, images, BATCH_SIZE))
    steps = steps_for(settings.epochs, images, BATCH_SIZE)
    if steps < _FEW_STEPS:
        log.warning("--epochs %d is only %d steps, too few to fit heads well. Leave it out.", settings.epochs, steps)
    return steps
