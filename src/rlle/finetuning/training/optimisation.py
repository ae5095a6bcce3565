"""What each mode trains, with which optimiser, and at what rates."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlle.finetuning.plan import Plan
from rlle.finetuning.training.schedule import Schedule
from rlle.models.ensemble import Classifier

_WARM_UP = 0.1
_MOMENTUM = 0.9


@dataclass(frozen=True)
class Optimisation:
    title: str
    network: nn.Module
    """Maps images to the logits that the objective takes."""
    start_training: Callable[[], object]
    """Puts its modules into the modes in which they train."""
    optimizer: torch.optim.Optimizer
    """Each of its groups has a `full_lr`."""
    rate: Callable[[int], float]
    """Maps a step to the share of the full learning rate."""
    frozen_statistics: bool = True
    """Whether BatchNorm keeps its running statistics."""


def joint_optimisation(classifier: Classifier, plan: Plan, schedule: Schedule) -> Optimisation:
    """Finetune the backbone and the heads together, each at its own rate."""
    rate = partial(schedule.rate, warm_up=_WARM_UP)
    return Optimisation("Finetuning the backbone", classifier, classifier.train, _split_rates(classifier, plan), rate)


def branch_optimisation(classifier: Classifier, plan: Plan, schedule: Schedule) -> Optimisation:
    """Train the copy and the heads likewise. Dropout stays off, since the network's own outputs are the targets."""
    rate = partial(schedule.rate, warm_up=_WARM_UP)
    network = _WithOwnLogits(classifier)
    return Optimisation("Training the branch", network, network.eval, _split_rates(classifier, plan), rate)


def scratch_optimisation(classifier: Classifier, plan: Plan, schedule: Schedule) -> Optimisation:
    """Train everything at one rate, which falls to a tenth at each drop."""
    groups = [{"params": list(classifier.parameters()), "full_lr": plan.backbone_lr}]
    optimizer: torch.optim.Optimizer
    if plan.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=_MOMENTUM, weight_decay=plan.scratch_decay, fused=True)
        # The fused step would leave this uninitialised if the loss scaler skipped the first update.
        for parameter in classifier.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    else:
        optimizer = torch.optim.Adam(groups, weight_decay=plan.scratch_decay, fused=True)
    drops = [round(share * schedule.steps) for share in plan.lr_drops]
    return Optimisation(
        title="Training the backbone",
        network=classifier,
        start_training=partial(nn.Module.train, classifier),
        optimizer=optimizer,
        rate=lambda step: 0.1 ** sum(step >= drop for drop in drops),
        frozen_statistics=False,
    )


OPTIMISATIONS = {"joint": joint_optimisation, "branch": branch_optimisation, "scratch": scratch_optimisation}


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def _split_rates(classifier: Classifier, plan: Plan) -> torch.optim.Optimizer:
    backbone = trainable(classifier.backbone)
    groups: Iterable[dict[str, Any]] = [
        {"params": list(classifier.heads.parameters()), "full_lr": plan.head_lr},
        {"params": [p for p in backbone if p.ndim > 1], "full_lr": plan.backbone_lr},
        # Biases and the gains of norms are not pulled towards zero.
        {"params": [p for p in backbone if p.ndim <= 1], "full_lr": plan.backbone_lr, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, weight_decay=plan.weight_decay, fused=True)


class _WithOwnLogits(nn.Module):
    """Maps images to [batch, 1 + heads, classes]: the network's own logits, and then those of its branch's heads."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> Tensor:
        heads = self.classifier.heads
        features = self.classifier.features(images)
        with torch.autocast(features.device.type, enabled=False):
            logits = heads(features.float())
            return torch.cat([heads.network_logits(features.float(), logits).detach()[:, None], logits], dim=1)
