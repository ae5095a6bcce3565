"""The loop that trains a backbone, on one device or on several."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from rlle.data.images.augmentation import augment, softened
from rlle.data.items import digest_of
from rlle.errors import InputError
from rlle.finetuning.plan import Plan
from rlle.finetuning.training.batches import BatchLoader
from rlle.finetuning.training.compiling import compiled_or_plain
from rlle.finetuning.training.objective import BatchShard, DivergenceCheck, Objective
from rlle.finetuning.training.optimisation import OPTIMISATIONS, trainable
from rlle.finetuning.training.resuming import Snapshots, uninterrupted
from rlle.finetuning.training.schedule import Schedule
from rlle.inference.cpu.folding import laid_out
from rlle.models.ensemble import Classifier, Normalise
from rlle.models.graft import example_images
from rlle.runtime.events import log, progress
from rlle.runtime.ranks import ranks

_CHECK_EVERY = 50
_STEPS_TO_SETTLE = 200
_BATCHES_TO_MEASURE = 8
# Compiling takes about a minute, which a run of this many pixels on one GPU should win back.
_PIXELS_WORTH_COMPILING = 500_000 * 224 * 224


class BackboneTrainer:
    """Trains a classifier in place. Between the checks of the loss, no step waits for the device."""

    def __init__(self, classifier: Classifier, objective: Objective, schedule: Schedule, plan: Plan) -> None:
        least = ranks().count * (2 if plan.mode == "scratch" else 1)  # BatchNorm needs two images on each rank.
        if schedule.labelled < least:
            raise InputError(
                f"This run needs batches of {least} training images or more, and has {schedule.labelled}. "
                "Raise --batch-size, which counts the images of all ranks."
            )
        compute = plan.training_compute
        self._classifier = classifier
        self._objective = objective
        self._schedule = schedule
        self._plan = plan
        self._compute = compute
        laid_out(classifier.to(compute.device))
        self._normalise = Normalise(classifier.preprocessing).to(compute.device)
        self._optimisation = OPTIMISATIONS[plan.mode](classifier, plan, schedule)
        self._scaler = torch.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        whole = BatchShard(ranks(), schedule.labelled, schedule.examples, schedule.unlabelled)
        self._shard = whole if ranks().count > 1 else None
        own_rows = range(schedule.images_per_step)[ranks().share]
        self._own_examples = sum(row >= schedule.labelled + schedule.unlabelled for row in own_rows)
        self._network: Callable[[Tensor], Tensor] = self._optimisation.network
        self._done = 0

    def run(self, loader: BatchLoader, snapshots: Snapshots) -> None:
        """Take the schedule's steps, from where `snapshots` left off."""
        steps = self._schedule.steps
        state = (self._classifier, self._optimisation.optimizer, self._scaler)
        first = self._done = snapshots.restore(*state)
        check = DivergenceCheck("Lower --backbone-lr or --head-lr, or try --precision fp32.")
        with (
            self._compute.kernels(),
            self._training(snapshots),
            closing(loader.batches(self._schedule, first)) as batches,
            progress(self._optimisation.title, steps - first, "steps") as advance,
        ):
            for step, (pixels, labels) in enumerate(batches, first):
                # Where the forward pass moves statistics, only whole steps can be resumed from.
                with nullcontext() if self._optimisation.frozen_statistics else uninterrupted():
                    loss = self.step(step, pixels, labels)
                saving = snapshots.due or step == steps - 1  # Calibrating and saving may yet fail.
                if saving or step % _CHECK_EVERY == 0:
                    check(loss, step + 1)
                if saving:
                    snapshots.save(step + 1, *state, is_last=step == steps - 1)
                advance(1)
        if not self._optimisation.frozen_statistics and steps < _STEPS_TO_SETTLE:
            self._measure_statistics(loader)
        ranks().broadcast(self._classifier)

    def step(self, step: int, pixels: Tensor, labels: Tensor) -> Tensor:
        """Update the weights, from one pass over all the images of the batch."""
        optimizer = self._optimisation.optimizer
        scaler = self._scaler
        schedule = self._schedule
        for group in optimizer.param_groups:
            group["lr"] = group["full_lr"] * self._optimisation.rate(step)
        # Seeding each step makes augmentation and dropout the same after a resume.
        self._seed(f"{schedule.seed} {step}")
        images = augment(self._normalise(pixels), self._plan.augment, schedule.images_per_step, ranks().share)
        if self._objective.exposure:
            repelling = range(schedule.labelled, schedule.labelled + schedule.unlabelled)
            images = softened(images, repelling, schedule.images_per_step, ranks().share)
        if not ranks().is_main:
            self._seed(f"{schedule.seed} {step} {ranks().index}")
        with self._compute.autocast():
            logits = self._network(images)
        loss = self._objective(self._classifier.heads, logits, labels, self._shard, examples=self._own_examples)
        scaler.scale(loss).backward()
        with uninterrupted():  # A snapshot taken halfway through an update would resume to other weights.
            scaler.step(optimizer)
            scaler.update()
            self._done = step + 1
        optimizer.zero_grad()
        return loss.detach()

    def _measure_statistics(self, loader: BatchLoader) -> None:
        """After a short run, BatchNorm's running averages still hold their start and the first steps."""
        backbone = self._classifier.backbone
        with self._compute.kernels(), closing(loader.batches(self._schedule)) as batches:
            update_bn((self._normalise(pixels) for pixels, _ in islice(batches, _BATCHES_TO_MEASURE)), backbone)

    def _seed(self, text: str) -> None:
        seed = int.from_bytes(digest_of(text)[:7])
        device = self._compute.device
        if device.type == "mps":
            torch.manual_seed(seed)  # It seeds every kind of device, which takes longer than a small step.
            return
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    @contextmanager
    def _training(self, snapshots: Snapshots) -> Iterator[None]:
        """Switch to training, save on an interruption, and leave the caller's random generators as they were."""
        device = self._compute.device
        classifier = self._classifier
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
            self._network = self._compiled(self._distributed(self._optimisation.network))
            self._optimisation.start_training()
            try:
                yield
            except BaseException as stop:
                interrupted = not isinstance(stop, Exception)
                if (
                    interrupted
                    and self._done
                    and snapshots.save(self._done, classifier, self._optimisation.optimizer, self._scaler)
                ):
                    log.warning("Stopped after step %d. Run the same command with --resume to go on.", self._done)
                raise
            finally:
                self._network = self._optimisation.network.eval()

    def _distributed(self, network: nn.Module) -> nn.Module:
        if ranks().count == 1:
            return network
        example = example_images(self._classifier.preprocessing.size).to(self._compute.device)
        gradients = torch.autograd.grad(network.eval()(example).sum(), trainable(network), allow_unused=True)
        unused = any(gradient is None for gradient in gradients)
        ranks().broadcast(network)
        return DistributedDataParallel(network, find_unused_parameters=unused, broadcast_buffers=False)

    def _compiled(self, network: nn.Module) -> Callable[[Tensor], Tensor]:
        schedule = self._schedule
        height, width = self._classifier.preprocessing.size
        images = (schedule.steps - self._done) * schedule.images_per_step / ranks().count
        worthwhile = self._compute.device.type == "cuda" and images * height * width >= _PIXELS_WORTH_COMPILING
        if self._plan.compile == "never" or (self._plan.compile == "auto" and not worthwhile):
            return network
        log.info("Compiling the network, so the first step is slow. --compile never skips that.")

        def first_call(images: Tensor) -> Tensor:
            self._network = compiled_or_plain(network, images)
            return self._network(images)

        return first_call
