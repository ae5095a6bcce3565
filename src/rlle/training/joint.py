"""Finetune the backbone and the heads together, each at its own learning rate."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice

import torch
from torch import Tensor

from rlle.config import FinetuneSettings
from rlle.data.augmentation import augment
from rlle.data.items import Item, digest_of
from rlle.data.loading import Batch, load_batches
from rlle.errors import RlleError
from rlle.models.ensemble import Classifier, Normalise
from rlle.models.folding import channels_last
from rlle.runtime.device import Compute
from rlle.runtime.events import log, progress
from rlle.runtime.signals import uninterrupted
from rlle.training.objective import DivergenceCheck, Objective
from rlle.training.resuming import Snapshots
from rlle.training.schedule import Schedule

_WARM_UP = 0.1
_CHECK_EVERY = 20


class JointRun:
    """Trains a classifier in place. Its heads should be fitted already."""

    def __init__(
        self,
        classifier: Classifier,
        objective: Objective,
        schedule: Schedule,
        settings: FinetuneSettings,
        compute: Compute,
    ) -> None:
        self._classifier, self._objective, self._schedule = classifier, objective, schedule
        self._settings, self._compute = settings, compute
        channels_last(classifier.to(compute.device))
        self._normalise = Normalise(classifier.preprocessing).to(compute.device)
        self._optimizer = _optimizer(classifier, settings)
        self._scaler = torch.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        self._done = 0

    def run(self, pool: Sequence[Item], labels: Tensor, snapshots: Snapshots) -> None:
        """Take the schedule's steps over `pool`, from where `snapshots` left off."""
        schedule, state = self._schedule, (self._classifier, self._optimizer, self._scaler)
        first = self._done = snapshots.restore(*state)
        check = DivergenceCheck("Lower --backbone-lr or --head-lr, or try --precision fp32.")
        items = (pool[row] for rows in islice(schedule.batches(), first, None) for row in rows)
        size, workers = schedule.labelled + schedule.unlabelled, self._compute.workers
        with (
            self._training(snapshots),
            closing(load_batches(items, self._classifier.preprocessing, batch_size=size, workers=workers)) as batches,
            progress("Finetuning the backbone", schedule.steps - first, "steps") as advance,
        ):
            for (step, rows), batch in zip(islice(enumerate(schedule.batches()), first, None), batches, strict=True):
                loss = self._step(step, _pixels(batch), labels[rows[: schedule.labelled].tolist()])
                saving = snapshots.due or step == schedule.steps - 1  # Calibrating and saving may yet fail.
                if saving or step % _CHECK_EVERY == 0:
                    check(loss, step + 1)
                if saving:
                    snapshots.save(step + 1, *state)
                advance(1)

    def _step(self, step: int, pixels: Tensor, labels: Tensor) -> Tensor:
        device, optimizer, scaler = self._compute.device, self._optimizer, self._scaler
        # Seeding each step makes augmentation and dropout the same after a resume.
        torch.manual_seed(int.from_bytes(digest_of(f"{self._settings.seed} {step}")[:7]))
        for group in optimizer.param_groups:
            group["lr"] = group["full_lr"] * self._schedule.rate(step, warm_up=_WARM_UP)
        images = augment(self._normalise(pixels.to(device)), self._settings.augment)
        with self._compute.autocast():
            logits = self._classifier(images)
        loss = self._objective(self._classifier.heads, logits, labels.to(device))
        scaler.scale(loss).backward()
        with uninterrupted():  # A snapshot taken halfway through an update would resume to other weights.
            scaler.step(optimizer)
            scaler.update()
            self._done = step + 1
        optimizer.zero_grad()
        return loss.detach()

    @contextmanager
    def _training(self, snapshots: Snapshots) -> Iterator[None]:
        """Switch to training, save on an interruption, and leave the caller's random generators as they were."""
        device = self._compute.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
            self._classifier.train()
            try:
                yield
            except BaseException as stop:
                interrupted = not isinstance(stop, Exception)
                if (
                    interrupted
                    and self._done
                    and snapshots.save(self._done, self._classifier, self._optimizer, self._scaler)
                ):
                    log.warning("Stopped after step %d. Run the same command with --resume to go on.", self._done)
                raise
            finally:
                self._classifier.eval()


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
            raise RlleError(f"{item.path} changed during training: {error}. Restore it, and run again with --resume.")
    return torch.from_numpy(batch.pixels)
