"""Finetune the backbone and the heads together, each at its own learning rate."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from rlle.config import FinetuneSettings
from rlle.data.augmentation import augment
from rlle.data.items import Item
from rlle.data.loading import Batch, load_batches
from rlle.errors import RlleError
from rlle.models.ensemble import Classifier, Normalise
from rlle.models.folding import channels_last
from rlle.runtime.device import Compute
from rlle.runtime.events import progress
from rlle.training.objective import Objective, check_finite
from rlle.training.schedule import Schedule

_WARM_UP = 0.1
_CHECK_EVERY = 20


def fit_jointly(
    classifier: Classifier,
    pool: Sequence[Item],
    labels: Tensor,
    objective: Objective,
    schedule: Schedule,
    settings: FinetuneSettings,
    compute: Compute,
) -> None:
    """Train `classifier` in place on the schedule's `pool`. Its heads should be fitted already."""
    device = compute.device
    channels_last(classifier.to(device))
    normalise, labels = Normalise(classifier.preprocessing).to(device), labels.to(device)
    optimizer = _optimizer(classifier, settings)
    scaler = torch.GradScaler(device.type, enabled=compute.precision == "fp16")
    items = (pool[row] for rows in schedule.batches() for row in rows)
    size = schedule.labelled + schedule.unlabelled
    with (
        closing(load_batches(items, classifier.preprocessing, batch_size=size, workers=compute.workers)) as batches,
        progress("Finetuning the backbone", schedule.steps, "steps") as advance,
        _training(classifier, device),
    ):
        for step, (rows, batch) in enumerate(zip(schedule.batches(), batches, strict=True)):
            torch.manual_seed(hash((settings.seed, step)))  # For augmentation and dropout.
            for group in optimizer.param_groups:
                group["lr"] = group["full_lr"] * schedule.rate(step, warm_up=_WARM_UP)
            images = augment(normalise(_pixels(batch).to(device)), settings.augment)
            with compute.autocast():
                logits = classifier(images)
            loss = objective(classifier.heads, logits, labels[rows[: schedule.labelled].tolist()])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if step % _CHECK_EVERY == 0 or step == schedule.steps - 1:
                check_finite(loss, step + 1, "--backbone-lr or --head-lr, or try --precision fp32")
            advance(1)


def _optimizer(classifier: Classifier, settings: FinetuneSettings) -> torch.optim.Optimizer:
    backbone = list(classifier.backbone.parameters())
    groups = [
        {"params": list(classifier.heads.parameters()), "full_lr": settings.head_lr},
        {"params": [p for p in backbone if p.ndim > 1], "full_lr": settings.backbone_lr},
        # Biases and the gains of norms are not pulled towards zero.
        {"params": [p for p in backbone if p.ndim <= 1], "full_lr": settings.backbone_lr, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)


def _pixels(batch: Batch) -> Tensor:
    for item, error in zip(batch.items, batch.errors, strict=True):
        if error:
            raise RlleError(f"{item.path} changed during training: {error}. Restore it and run again.")
    return torch.from_numpy(batch.pixels)


@contextmanager
def _training(classifier: Classifier, device: torch.device) -> Iterator[None]:
    """Switch to training, and afterwards give the caller's random generators back as they were."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
        classifier.train()
        try:
            yield
        finally:
            classifier.eval()
