"""How a model's heads are trained. A checkpoint stores this, so `teach` trains them as `finetune` did."""

import math
from typing import Literal, NamedTuple

from rlle.models.origin import Record
from rlle.settings import (
    DEFAULT_HEAD_LR,
    EXPOSED_REPULSION_WEIGHT,
    HEAD_BATCH_SIZES,
    LEAST_REPULSION_WEIGHT,
    LONG_HEAD_STEPS,
    QUICK_HEAD_STEPS,
    USUAL_HOLDOUT,
    FinetuneSettings,
    Method,
    Mode,
    RepulsionSpace,
)
from rlle.settings.fields import Count, NonNegative, Positive

_MOST_ADDED_STEPS = 3000


class HeadTraining(NamedTuple):
    """An amount of training."""

    steps: Count
    learning_rate: Positive

    def after(self, earlier: "HeadTraining | None") -> "HeadTraining":
        """Count two runs as one at the higher rate. Far more steps change little, and would slow every later run."""
        if earlier is None:
            return self
        rate = max(earlier.learning_rate, self.learning_rate)
        steps = math.ceil((earlier.steps * earlier.learning_rate + self.steps * self.learning_rate) / rate)
        return HeadTraining(min(steps, max(_MOST_ADDED_STEPS, earlier.steps, self.steps)), rate)


class HeadSettings(Record):
    method: Method
    heads: Count
    seed: int
    holdout: float
    """The share of a class to hold out, where the model calibrates on held-out images."""
    epochs: Count
    steps: Count
    exact_epochs: bool
    """The heads train for `epochs`, even if that is fewer than `steps`."""
    learning_rate: Positive
    quick: bool
    """They take few steps, and make up for it with a higher rate where the features are small."""
    batch_sizes: tuple[Count, Count]
    """The smallest and the largest."""
    weight_decay: NonNegative
    repulsion_space: RepulsionSpace
    repulsion_weight: float | Literal["1/N"] | None
    """As the user gave it."""
    exposure_weight: NonNegative = 0.0

    @property
    def least_training(self) -> HeadTraining:
        """Much data makes a run longer than this."""
        return HeadTraining(self.steps, self.learning_rate)

    def weight_for(self, images: int) -> float:
        """Return the repulsion's weight for this many training images."""
        if self.repulsion_weight is None:
            # 1/N is the paper's exact force, but beyond a few thousand images it no longer moves the heads.
            return max(1 / images, EXPOSED_REPULSION_WEIGHT if self.exposure_weight else LEAST_REPULSION_WEIGHT)
        return 1 / images if self.repulsion_weight == "1/N" else self.repulsion_weight

    def unexposed(self) -> "HeadSettings":
        """Return the settings for heads on a backbone that never met the repulsion images."""
        return self.model_copy(update={"exposure_weight": 0.0})

    def with_training(self, training: HeadTraining) -> "HeadSettings":
        """Return the settings for new heads that must learn what others learnt in that much training."""
        return self.model_copy(update={**training._asdict(), "exact_epochs": False, "quick": False})


def head_settings_for(settings: FinetuneSettings, *, method: Method, heads: int, mode: Mode) -> HeadSettings:
    """Gather the heads' settings from what the user asked of `finetune`, and what was decided for them."""
    exact_epochs = settings.epochs if mode == "heads" else None
    has_usual_rate = settings.head_lr == DEFAULT_HEAD_LR
    steps = settings.head_steps or (QUICK_HEAD_STEPS if has_usual_rate and not exact_epochs else LONG_HEAD_STEPS)
    batch_size = settings.head_batch_size
    return HeadSettings(
        method=method,
        heads=heads,
        seed=settings.seed,
        holdout=settings.holdout or USUAL_HOLDOUT,
        epochs=exact_epochs or settings.head_epochs,
        steps=steps,
        exact_epochs=exact_epochs is not None,
        learning_rate=settings.head_lr,
        quick=has_usual_rate and steps == QUICK_HEAD_STEPS and not exact_epochs,
        batch_sizes=(batch_size, batch_size) if batch_size else HEAD_BATCH_SIZES,
        weight_decay=settings.weight_decay,
        repulsion_space=settings.repulsion_space,
        repulsion_weight=settings.repulsion_weight,
        exposure_weight=settings.exposure_weight if mode in ("joint", "branch") and method == "fs-rlle" else 0.0,
    )
