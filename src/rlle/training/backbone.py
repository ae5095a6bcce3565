"""The one loop that trains a backbone, on one device or on several."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from rlle.config import FinetuneSettings
from rlle.data.augmentation import augment
from rlle.data.items import digest_of
from rlle.errors import InputError, first_line
from rlle.models.ensemble import Classifier, Normalise
from rlle.models.folding import channels_last
from rlle.models.graft import example_images
from rlle.runtime.device import Compute
from rlle.runtime.events import log, progress
from rlle.runtime.ranks import connect, ranks
from rlle.runtime.signals import uninterrupted
from rlle.training.feeding import Feed
from rlle.training.objective import DivergenceCheck, Objective, Part
from rlle.training.plans import Plan
from rlle.training.resuming import Snapshots
from rlle.training.schedule import Schedule

_CHECK_EVERY = 50
_STEPS_TO_SETTLE, _BATCHES_TO_MEASURE = 200, 8
# Compiling takes about a minute, which a run of this many pixels on one GPU should win back.
_PIXELS_WORTH_COMPILING = 500_000 * 224 * 224


class BackboneRun:
    """Trains a classifier in place. Between the checks of the loss, no step waits for the device."""

    def __init__(
        self,
        classifier: Classifier,
        objective: Objective,
        schedule: Schedule,
        plan_for: Callable[[Classifier, FinetuneSettings, Schedule], Plan],
        settings: FinetuneSettings,
        compute: Compute,
    ) -> None:
        if schedule.labelled < (
            least := ranks().count * (2 if settings.mode == "scratch" else 1)
        ):  # Two for BatchNorm.
            raise InputError(
                f"This run needs batches of {least} training images or more, and has {schedule.labelled}. "
                "Raise --batch-size, which counts the images of all ranks."
            )
        self._classifier, self._objective, self._schedule = classifier, objective, schedule
        self._settings, self._compute = settings, compute
        channels_last(classifier.to(compute.device))
        self._normalise = Normalise(classifier.preprocessing).to(compute.device)
        self._plan = plan_for(classifier, settings, schedule)
        self._scaler = torch.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        self._part = Part(ranks(), schedule.labelled) if ranks().count > 1 else None
        self._network: Callable[[Tensor], Tensor] = classifier
        self._done = 0

    def run(self, feed: Feed, snapshots: Snapshots) -> None:
        """Take the schedule's steps, from where `snapshots` left off."""
        steps, state = self._schedule.steps, (self._classifier, self._plan.optimizer, self._scaler)
        first = self._done = snapshots.restore(*state)
        check = DivergenceCheck("Lower --backbone-lr or --head-lr, or try --precision fp32.")
        with (
            self._training(snapshots),
            closing(feed.batches(self._schedule, first)) as batches,
            progress(self._plan.title, steps - first, "steps") as advance,
        ):
            for step, (pixels, labels) in enumerate(batches, first):
                # Where the forward pass moves statistics, only whole steps can be resumed from.
                with nullcontext() if self._plan.frozen_statistics else uninterrupted():
                    loss = self.step(step, pixels, labels)
                saving = snapshots.due or step == steps - 1  # Calibrating and saving may yet fail.
                if saving or step % _CHECK_EVERY == 0:
                    check(loss, step + 1)
                if saving:
                    snapshots.save(step + 1, *state)
                advance(1)
        if not self._plan.frozen_statistics and steps < _STEPS_TO_SETTLE:
            self._measure_statistics(feed)
        ranks().copy_leader(self._classifier)

    def step(self, step: int, pixels: Tensor, labels: Tensor) -> Tensor:
        """Update the weights, from one pass over the training and the repulsion images together."""
        optimizer, scaler, schedule = self._plan.optimizer, self._scaler, self._schedule
        for group in optimizer.param_groups:
            group["lr"] = group["full_lr"] * self._plan.rate(step)
        # Seeding each step makes augmentation and dropout the same after a resume.
        self._seed(f"{schedule.seed} {step}")
        whole = schedule.labelled + schedule.unlabelled
        images = augment(self._normalise(pixels), self._settings.augment, whole, ranks().share)
        if not ranks().leads:
            self._seed(f"{schedule.seed} {step} {ranks().index}")
        with self._compute.autocast():
            logits = self._network(images)
        loss = self._objective(self._classifier.heads, logits, labels, self._part)
        scaler.scale(loss).backward()
        with uninterrupted():  # A snapshot taken halfway through an update would resume to other weights.
            scaler.step(optimizer)
            scaler.update()
            self._done = step + 1
        optimizer.zero_grad()
        return loss.detach()

    def _measure_statistics(self, feed: Feed) -> None:
        """After a short run, BatchNorm's running averages still hold their start and the first steps."""
        backbone = self._classifier.backbone
        with closing(feed.batches(self._schedule)) as batches:
            update_bn((self._normalise(pixels) for pixels, _ in islice(batches, _BATCHES_TO_MEASURE)), backbone)

    def _seed(self, text: str) -> None:
        seed = int.from_bytes(digest_of(text)[:7])
        if self._compute.device.type == "cpu":  # Seeding every kind of device takes longer than a small step.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    @contextmanager
    def _training(self, snapshots: Snapshots) -> Iterator[None]:
        """Switch to training, save on an interruption, and leave the caller's random generators as they were."""
        device, classifier = self._compute.device, self._classifier
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
            self._network = self._compiled(self._distributed(classifier))
            if self._plan.frozen_statistics:
                classifier.train()
            else:
                nn.Module.train(classifier)
            try:
                yield
            except BaseException as stop:
                interrupted = not isinstance(stop, Exception)
                if (
                    interrupted
                    and self._done
                    and snapshots.save(self._done, classifier, self._plan.optimizer, self._scaler)
                ):
                    log.warning("Stopped after step %d. Run the same command with --resume to go on.", self._done)
                raise
            finally:
                self._network = classifier.eval()

    def _distributed(self, classifier: Classifier) -> nn.Module:
        if ranks().count == 1:
            return classifier
        connect()
        example = example_images(classifier.preprocessing.size).to(self._compute.device)
        gradients = torch.autograd.grad(
            classifier.eval()(example).sum(), list(classifier.parameters()), allow_unused=True
        )
        unused = any(gradient is None for gradient in gradients)
        ranks().copy_leader(classifier)
        return DistributedDataParallel(classifier, find_unused_parameters=unused, broadcast_buffers=False)

    def _compiled(self, network: nn.Module) -> Callable[[Tensor], Tensor]:
        schedule, (height, width) = self._schedule, self._classifier.preprocessing.size
        images = (schedule.steps - self._done) * (schedule.labelled + schedule.unlabelled) / ranks().count
        worthwhile = self._compute.device.type == "cuda" and images * height * width >= _PIXELS_WORTH_COMPILING
        if self._settings.compile == "never" or (self._settings.compile == "auto" and not worthwhile):
            return network
        log.info("Compiling the network, so the first step is slow. --compile never skips that.")
        compiled = torch.compile(network, dynamic=False)

        def first_call(images: Tensor) -> Tensor:
            try:
                logits: Tensor = compiled(images)
                self._network = compiled
            except torch._dynamo.exc.TorchDynamoException as error:  # Such as a missing C++ compiler or Triton.
                log.warning("Going on without torch.compile, which failed: %s.", first_line(error))
                logits, self._network = network(images), network
            return logits

        return first_call
