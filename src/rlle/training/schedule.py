"""Which images each step sees, and at what learning rate. Both follow from the seed and the step alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Schedule:
    """Steps over a pool that holds the training images first, then each repulsion source in turn."""

    training_images: int
    repulsion_images: Sequence[int]
    batch_size: int
    steps: int
    seed: int

    @property
    def labelled(self) -> int:
        """How many rows at the start of each batch are training images."""
        return min(self.batch_size, self.training_images)

    @property
    def unlabelled(self) -> int:
        """Half as many, as in the paper."""
        return max(1, self.batch_size // 2) if self.repulsion_images else 0

    def batches(self) -> Iterator[np.ndarray]:
        """Yield each step's rows of the pool. Training images come in shuffled passes."""
        rng = np.random.default_rng([self.seed, self.batch_size, self.steps])
        sizes = np.array(self.repulsion_images, dtype=np.int64)
        starts = self.training_images + sizes.cumsum() - sizes
        waiting = np.empty(0, np.int64)
        for _ in range(self.steps):
            if len(waiting) < self.labelled:
                waiting = np.concatenate([waiting, rng.permutation(self.training_images)])
            rows, waiting = waiting[: self.labelled], waiting[self.labelled :]
            if self.unlabelled:
                # Every source has the same share, so that a large one does not drown a small one.
                sources = rng.integers(len(sizes), size=self.unlabelled)
                rows = np.concatenate([rows, starts[sources] + rng.integers(sizes[sources])])
            yield rows

    def rate(self, step: int, *, warm_up: float = 0.0) -> float:
        """Return the share of the full learning rate: a linear rise, then a cosine down to zero."""
        rise = min(1.0, (step + 1) / max(1.0, warm_up * self.steps))
        return rise * (1 + math.cos(math.pi * step / self.steps)) / 2


def steps_for(epochs: int, images: int, batch_size: int) -> int:
    return epochs * math.ceil(images / batch_size)
