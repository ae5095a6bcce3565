"""Fit the heads on features that were computed once."""

import torch
from torch import Tensor

from rlle.core.heads import Heads
from rlle.runtime.events import progress
from rlle.training.objective import Objective, check_finite
from rlle.training.schedule import Schedule

BATCH_SIZE = 32
_CHECK_EVERY = 100


def fit_heads(
    heads: Heads,
    features: Tensor,
    labels: Tensor,
    objective: Objective,
    schedule: Schedule,
    *,
    learning_rate: float,
    weight_decay: float,
) -> None:
    """Train `heads` in place, on their device. `features` is the schedule's pool, [images, features]."""
    device = heads.weight.device
    features, labels = features.to(device), labels.to(device)
    optimizer = torch.optim.AdamW(heads.parameters(), learning_rate, weight_decay=weight_decay, fused=True)
    with progress("Fitting the heads", schedule.steps, "steps") as advance, torch.enable_grad():
        for step, batch in enumerate(schedule.batches()):
            rows = torch.from_numpy(batch).to(device)
            optimizer.param_groups[0]["lr"] = learning_rate * schedule.rate(step)
            loss = objective(heads, heads(features[rows]), labels[rows[: schedule.labelled]])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % _CHECK_EVERY == 0 or step == schedule.steps - 1:
                check_finite(loss, step + 1, "--head-lr or --repulsion-weight")
            advance(1)
