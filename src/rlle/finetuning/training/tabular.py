"""The training loop for inputs that are rows of a table: heads on features, and networks on vectors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rlle.core.heads import Heads, centre_heads, heads_from
from rlle.finetuning.training.objective import DivergenceCheck, Objective
from rlle.finetuning.training.schedule import Schedule
from rlle.inference.cpu.packing import can_pack
from rlle.runtime.device import room_on, to_device
from rlle.runtime.events import Advance, progress
from rlle.runtime.streams import PRODUCTS_FOR_ONE_THREAD, single_threaded

_CHECK_EVERY = 50
# Independent heads train in groups, whose batches together stay in the processor's cache.
_FEATURES_AT_ONCE = 1 << 20
# oneDNN rearranges the weights in every step, which only a large product repays.
_ONEDNN_ROWS, _ONEDNN_WEIGHTS = 96, 1_000_000


@dataclass(frozen=True)
class TabularTrainer:
    """AdamW with cosine decay of the learning rate."""

    schedule: Schedule
    learning_rate: float
    weight_decay: float
    advice: str = "Lower --head-lr or --repulsion-weight."

    def run(
        self,
        parameters: Iterable[nn.Parameter],
        loss_of: Callable[[Tensor], Tensor],
        after_step: Advance = lambda _: None,
        batches: Iterable[np.ndarray] | None = None,
    ) -> None:
        """`loss_of` gets each step's rows: the schedule's, unless there are other `batches`."""
        parameters = list(parameters)
        is_small = self.schedule.labelled * sum(each.numel() for each in parameters) <= PRODUCTS_FOR_ONE_THREAD
        optimizer = torch.optim.AdamW(parameters, self.learning_rate, weight_decay=self.weight_decay, fused=True)
        check = DivergenceCheck(self.advice)
        with torch.enable_grad(), single_threaded(is_small):
            for step, rows in enumerate(batches or self.schedule.batches()):
                optimizer.param_groups[0]["lr"] = self.learning_rate * self.schedule.rate(step)
                loss = loss_of(torch.from_numpy(rows))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if step % _CHECK_EVERY == 0 or step == self.schedule.steps - 1:
                    check(loss, step + 1)
                after_step(1)


def batch_of(table: Tensor, rows: Tensor, device: torch.device) -> Tensor:
    return to_device(table.index_select(0, to_device(rows, table.device)), device)


def fit_heads(
    heads: Heads,
    features: Tensor,
    labels: Tensor | None,
    objective: Objective,
    trainer: TabularTrainer,
    folds: Tensor | None = None,
) -> list[Heads]:
    """Train `heads` in place, on their device. `features` is the schedule's pool, [images, features].

    `folds` gives each row a number from 0, or -1. For each number, a copy of the heads is trained without those rows,
    and returned. All train side by side, since small steps cost little more than one. Without labels, the heads' mean
    stays where it is, and its own predictions are the targets.
    """
    device = heads.weight.device
    schedule = trainer.schedule
    layer = heads.mean_layer()
    features = features.to(device) if features.nbytes <= room_on(device) else features
    if objective.method == "sub-ensemble" and labels is not None:
        _fit_independently(heads, features, labels, trainer)
        return []
    folds = torch.full((len(features),), -1) if folds is None else folds
    outside_fold = folds[:, None] != torch.arange(int(folds.max()) + 1)
    kept = torch.cat([torch.ones(len(folds), 1), outside_fold], dim=1).to(device)  # [images, ensembles]
    copies = kept.shape[1]
    stacked = heads.with_weights(heads.weight.repeat(copies, 1, 1), heads.bias.repeat(copies, 1))
    # These share their memory with it.
    ensembles = list(map(heads.with_weights, stacked.weight.chunk(copies), stacked.bias.chunk(copies)))

    def loss_of(rows: Tensor) -> Tensor:
        logits = _logits(stacked, batch_of(features, rows, device))
        if labels is None:
            targets = logits[: schedule.labelled].detach().mean(1).softmax(1)
        else:
            targets = batch_of(labels, rows[: schedule.labelled], device)
        return objective(stacked, logits, targets, examples=schedule.examples, kept=batch_of(kept, rows, device))

    with progress("Fitting the heads", schedule.steps, "steps") as advance:

        def after_step(amount: int) -> None:
            for ensemble in ensembles if labels is None else ():
                centre_heads(ensemble, *layer)
            advance(amount)

        trainer.run(stacked.parameters(), loss_of, after_step)
    heads.load_state_dict(ensembles[0].state_dict())
    return ensembles[1:]


def _logits(heads: Heads, features: Tensor) -> Tensor:
    """Return the heads' logits. With AVX-512, oneDNN's large products are faster than PyTorch's default ones."""
    has_kernel = can_pack(features.device, features.dtype) and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if not has_kernel or len(features) < _ONEDNN_ROWS or heads.weight.numel() < _ONEDNN_WEIGHTS:
        return heads.forward(features)
    inputs = heads.inputs_of(features).to_mkldnn()
    logits = nn.functional.linear(inputs, heads.weight.flatten(0, 1), heads.bias.flatten()).to_dense()
    return torch.unflatten(logits, 1, (heads.count, heads.classes))


def _fit_independently(heads: Heads, features: Tensor, labels: Tensor, trainer: TabularTrainer) -> None:
    """A sub-ensemble (Valdenegro-Toro, 2023): each head has its own batches, and ends as if it had trained alone."""
    device = heads.weight.device
    schedule = trainer.schedule

    def loss_of(group: Heads, rows: Tensor) -> Tensor:
        inputs = torch.unflatten(batch_of(features, rows.flatten(), device), 0, rows.shape)  # [heads, batch, features]
        logits = torch.baddbmm(group.bias[:, :, None], group.weight, inputs.mT)  # [heads, classes, batch]
        targets = batch_of(labels, rows.flatten(), device).view(rows.shape)
        return torch.nn.functional.cross_entropy(logits, targets) * group.count

    groups = torch.arange(heads.count).split(max(1, _FEATURES_AT_ONCE // (schedule.labelled * heads.features)))
    with progress("Fitting the heads", schedule.steps * len(groups), "steps") as advance, torch.no_grad():
        for numbers in groups:
            group = heads_from(heads.weight[numbers], heads.bias[numbers])
            trainer.run(group.parameters(), partial(loss_of, group), advance, schedule.own_batches(numbers.tolist()))
            heads.weight[numbers], heads.bias[numbers] = group.weight, group.bias
