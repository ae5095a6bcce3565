"""The rows that training draws its batches from, and the training of heads on their features."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlle.checkpoints.head_settings import HeadSettings, HeadTraining
from rlle.checkpoints.table import ImageTable, Role, Row
from rlle.core.heads import Heads
from rlle.finetuning.folds import Folds, fold_of_each
from rlle.finetuning.rows import features_of
from rlle.finetuning.training.objective import Objective
from rlle.finetuning.training.schedule import PoolSizes, head_rate, head_schedule
from rlle.finetuning.training.tabular import TabularTrainer, fit_heads
from rlle.runtime.ranks import ranks


@dataclass(frozen=True)
class Pool:
    training: list[Row]
    repulsion: list[list[Row]]
    """One list for each source."""
    examples: list[Row]
    """Of unknowns."""

    @classmethod
    def of(cls, table: ImageTable, settings: HeadSettings) -> "Pool":
        if settings.method != "fs-rlle":  # The other methods' losses have no term for unlabelled images.
            return cls(table.training_samples, [], [])
        return cls(table.training_samples, list(table.repulsion.values()), table.having(Role.UNKNOWN))

    @property
    def rows(self) -> list[Row]:
        """In the order that a `Schedule` counts them."""
        return [*self.training, *(row for source in self.repulsion for row in source), *self.examples]

    @property
    def sizes(self) -> PoolSizes:
        return PoolSizes(len(self.training), list(map(len, self.repulsion)), len(self.examples))

    def objective(self, settings: HeadSettings) -> Objective:
        weight = settings.weight_for(len(self.training))
        return Objective(settings.method, weight, settings.repulsion_space, settings.exposure_weight)


@dataclass(frozen=True)
class TrainedHeads:
    by_fold: list[Heads]
    """For each fold, the heads that trained without it."""
    training: HeadTraining


def train_heads(
    heads: Heads, pool: Pool, labels: Tensor | None, settings: HeadSettings, device: torch.device, folds: Folds
) -> TrainedHeads:
    """Train `heads` in place on the whole pool, and a copy of them for each fold. They end up on `device`."""
    rows = pool.rows
    features = features_of(rows, heads.features)
    schedule = head_schedule(settings, pool.sizes)
    rate = head_rate(settings, schedule.steps, features[: len(pool.training)])
    trainer = TabularTrainer(schedule, rate, settings.weight_decay)
    by_fold = fit_heads(
        heads.to(device), features, labels, pool.objective(settings), trainer, fold_of_each(rows, folds)
    )
    for each in (heads, *by_fold):
        ranks().broadcast(each)
    return TrainedHeads(by_fold, HeadTraining(schedule.steps, rate))
