"""From settings and features to training runs."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from rlle.config import HEAD_BATCH_SIZE, HEAD_EPOCHS, JOINT_BATCH_SIZE, LARGEST_HEAD_BATCH, FinetuneSettings
from rlle.core.landmarks import Landmarks, find_landmarks
from rlle.core.prediction import Predictor
from rlle.data.items import digest_of
from rlle.data.split import hold_out
from rlle.errors import RlleError
from rlle.models.checkpoint import Checkpoint
from rlle.models.ensemble import Classifier
from rlle.models.features import Extractor, Features
from rlle.models.tables import joined_tables
from rlle.models.tensor_files import fingerprint
from rlle.runtime.device import Compute
from rlle.runtime.events import log
from rlle.runtime.ranks import ranks
from rlle.training.backbone import BackboneRun
from rlle.training.feeding import Feed
from rlle.training.heads import fit_heads
from rlle.training.objective import Objective
from rlle.training.plans import joint_plan
from rlle.training.resuming import Snapshots
from rlle.training.schedule import Schedule, steps_for
from rlle.workflows.training_data import TrainingData, labels_of

_FEW_STEPS, _ENOUGH_STEPS = 300, 3000
_LARGE_DROP = 0.1
# In joint mode each of these costs one more backbone pass.
_LANDMARK_IMAGES, _LANDMARK_IMAGES_PER_CLASS = 10_000, 20
# What may change between a run and its resumption. Paths may, because the content behind them is compared.
_FREE_ON_RESUME = {
    *("resume", "output", "report", "workers", "device", "novelty", "compile"),
    *("model", "weights", "classes", "data", "val", "repulsion"),
}


def fit(
    checkpoint: Checkpoint, data: TrainingData, settings: FinetuneSettings, compute: Compute, output: Path
) -> tuple[Landmarks, Features]:
    """Train the checkpoint's classifier in place. Return its landmarks, and the held-out images as it sees them now."""
    classifier, pool = checkpoint.classifier, [data.training, *data.repulsion.values()]
    images, *repulsion_images = map(len, pool)
    labels = labels_of(data.training, classifier)
    objective = Objective(settings.method, settings.repulsion_weight or 0.0, settings.repulsion_space)
    snapshots = _snapshots(classifier, pool, settings, output) if settings.mode == "joint" else None

    fit_heads(
        classifier.heads.to(compute.device),
        joined_tables([features.values for features in pool]),
        labels,
        objective,
        head_schedule(settings, images, repulsion_images),
        learning_rate=settings.head_lr,
        weight_decay=settings.weight_decay,
    )
    ranks().copy_leader(classifier.heads)
    sample = _landmark_sample(data.training, classifier, settings.seed)
    if snapshots is None:
        return _landmarks(sample, checkpoint, settings.seed), data.held_out

    frozen = _predicted(checkpoint, data.held_out)
    assert labels is not None and settings.epochs
    batch_size = settings.batch_size or JOINT_BATCH_SIZE
    schedule = Schedule(
        images, repulsion_images, batch_size, steps_for(settings.epochs, images, batch_size), settings.seed
    )
    items = [item for features in pool for item in features.items]
    run = BackboneRun(classifier, objective, schedule, joint_plan, settings, compute)
    run.run(Feed(items, labels, classifier.preprocessing, compute), snapshots)
    extractor = Extractor(classifier, compute, cached=False)
    sample = extractor.extract(sample.items, "Training images, again")
    held_out = extractor.extract(data.held_out.items, "Calibration images")
    if extractor.unreadable:
        raise RlleError("Some images changed during training. Restore them, and run again with --resume.")
    _warn_of_collapse(frozen, _predicted(checkpoint, held_out), labels_of(held_out, classifier))
    return _landmarks(sample, checkpoint, settings.seed), held_out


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


def _landmarks(sample: Features, checkpoint: Checkpoint, seed: int) -> Landmarks:
    labels = labels_of(sample, checkpoint.classifier)
    labels = _predicted(checkpoint, sample) if labels is None else labels
    return find_landmarks(sample.values, labels, len(checkpoint.classifier.classes), seed)


def _snapshots(classifier: Classifier, pool: list[Features], settings: FinetuneSettings, output: Path) -> Snapshots:
    identity = settings.model_dump(exclude=_FREE_ON_RESUME) | {
        "starting weights": fingerprint(classifier.backbone.state_dict()),
        "images": digest_of(*(digest for features in pool for digest in features.digests)).hex(),
        "labels": digest_of(*(str(item.label) for item in pool[0].items)).hex(),
    }
    return Snapshots(output, identity, resume=settings.resume)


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


def head_schedule(settings: FinetuneSettings, images: int, repulsion_images: Sequence[int]) -> Schedule:
    asked = settings.epochs if settings.mode == "heads" else None
    epochs, batch_size = asked or HEAD_EPOCHS, settings.head_batch_size or HEAD_BATCH_SIZE
    # With many classes, updating the heads costs more than 32 images do. So steps beyond the fewest grow instead.
    while (
        not settings.head_batch_size
        and batch_size < LARGEST_HEAD_BATCH
        and steps_for(epochs, images, 2 * batch_size) >= max(settings.head_steps, _ENOUGH_STEPS)
    ):
        batch_size *= 2
    steps = steps_for(epochs, images, batch_size)
    if not asked:  # Small data needs a number of steps, not of epochs.
        steps = max(steps, settings.head_steps)
    elif steps < _FEW_STEPS:
        log.warning("--epochs %d is only %d steps, too few to fit heads well. Leave it out.", asked, steps)
    return Schedule(images, repulsion_images, batch_size, steps, settings.seed)
