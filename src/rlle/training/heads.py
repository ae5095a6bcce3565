"""Fit the heads on features that were computed once."""

from functools import partial

import torch
from torch import Tensor

from rlle.core.heads import Heads, centre_heads, heads_from
from rlle.runtime.device import room_on
from rlle.runtime.events import progress
from rlle.training.descent import Descent, batch_of
from rlle.training.objective import Objective

# Independent heads train in groups, whose batches together stay in the processor's cache.
_FEATURES_AT_ONCE = 1 << 20


def fit_heads(heads: Heads, features: Tensor, labels: Tensor | None, objective: Objective, descent: Descent) -> None:
    """Train `heads` in place, on their device. `features` is the schedule's pool, [images, features].

    Without labels, the heads' mean stays where it is, and its own predictions are the targets.
    """
    device, labelled, layer = heads.weight.device, descent.schedule.labelled, heads.mean_layer()
    features = features.to(device) if features.nbytes <= room_on(device) else features
    if objective.method == "sub-ensemble":
        assert labels is not None
        _fit_independently(heads, features, labels, descent)
        return

    def loss_of(rows: Tensor) -> Tensor:
        logits = heads(batch_of(features, rows, device))
        if labels is None:
            return objective(heads, logits, logits[:labelled].detach().mean(1).softmax(1))
        return objective(heads, logits, batch_of(labels, rows[:labelled], device))

    with progress("Fitting the heads", descent.schedule.steps, "steps") as advance:

        def after_step(amount: int) -> None:
            if labels is None:
                centre_heads(heads, *layer)
            advance(amount)

        descent.run(heads.parameters(), loss_of, after_step)


def _fit_independently(heads: Heads, features: Tensor, labels: Tensor, descent: Descent) -> None:
    """Give each head its own order of batches. It ends as it would have if trained alone."""
    device, schedule = heads.weight.device, descent.schedule

    def loss_of(group: Heads, rows: Tensor) -> Tensor:
        inputs = torch.unflatten(batch_of(features, rows.flatten(), device), 0, rows.shape)  # [heads, batch, features]
        logits = torch.baddbmm(group.bias[:, :, None], group.weight, inputs.mT)  # [heads, classes, batch]
        targets = batch_of(labels, rows.flatten(), device).view(rows.shape)
        return torch.nn.functional.cross_entropy(logits, targets) * group.count

    groups = torch.arange(heads.count).split(max(1, _FEATURES_AT_ONCE // (schedule.labelled * heads.features)))
    with progress("Fitting the heads", schedule.steps * len(groups), "steps") as advance, torch.no_grad():
        for numbers in groups:
            group = heads_from(heads.weight[numbers], heads.bias[numbers])
            descent.run(group.parameters(), partial(loss_of, group), advance, schedule.own_batches(numbers.tolist()))
            heads.weight[numbers], heads.bias[numbers] = group.weight, group.bias
