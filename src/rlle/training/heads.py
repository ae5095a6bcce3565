"""Fit the heads on features that were computed once."""

import torch
from torch import Tensor

from rlle.core.heads import Heads, centre_heads
from rlle.runtime.device import room_on, upload
from rlle.runtime.events import progress
from rlle.training.objective import DivergenceCheck, Objective
from rlle.training.schedule import Schedule

_CHECK_EVERY = 50


def fit_heads(
    heads: Heads,
    features: Tensor,
    labels: Tensor | None,
    objective: Objective,
    schedule: Schedule,
    *,
    learning_rate: float,
    weight_decay: float,
) -> None:
    """Train `heads` in place, on their device. `features` is the schedule's pool, [images, features].

    Without labels, the heads' mean stays where it is, and its own predictions are the targets.
    """
    device = heads.weight.device
    if features.nbytes <= room_on(device):
        features = features.to(device)
    labels = None if labels is None else labels.to(device)
    layer = heads.weight.detach().mean(0), heads.bias.detach().mean(0)
    optimizer = torch.optim.AdamW(heads.parameters(), learning_rate, weight_decay=weight_decay, fused=True)
    check = DivergenceCheck("Lower --head-lr or --repulsion-weight.")
    with progress("Fitting the heads", schedule.steps, "steps") as advance, torch.enable_grad():
        for step, batch in enumerate(schedule.batches()):
            rows = torch.from_numpy(batch)
            optimizer.param_groups[0]["lr"] = learning_rate * schedule.rate(step)
            logits = heads(_batch_of(features, rows, device))
            if labels is None:
                targets = logits[: schedule.labelled].detach().mean(1).softmax(1)
            else:
                targets = _batch_of(labels, rows[: schedule.labelled], device)
            loss = objective(heads, logits, targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if labels is None:
                centre_heads(heads, *layer)
            if step % _CHECK_EVERY == 0 or step == schedule.steps - 1:
                check(loss, step + 1)
            advance(1)


def _batch_of(table: Tensor, rows: Tensor, device: torch.device) -> Tensor:
    return upload(table.index_select(0, upload(rows, table.device)), device)
