"""The ways in which a backbone is optimised."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlle.config import FinetuneSettings
from rlle.models.ensemble import Classifier
from rlle.training.schedule import Schedule

_WARM_UP = 0.1
_MOMENTUM = 0.9
_USUAL_DROPS = (0.5, 0.8)  # Epochs 25 and 40 of the paper's 50.


@dataclass(frozen=True)
class Plan:
    title: str
    optimizer: torch.optim.Optimizer
    """Each of its groups has a `full_lr`."""
    rate: Callable[[int], float]
    """The share of that at each step."""
    frozen_statistics: bool


def joint_plan(classifier: Classifier, settings: FinetuneSettings, schedule: Schedule) -> Plan:
    """Finetune the backbone and the heads together, each at its own rate."""
    backbone = list(classifier.backbone.parameters())
    groups = [
        {"params": list(classifier.heads.parameters()), "full_lr": settings.head_lr},
        {"params": [p for p in backbone if p.ndim > 1], "full_lr": settings.backbone_lr},
        # Biases and the gains of norms are not pulled towards zero.
        {"params": [p for p in backbone if p.ndim <= 1], "full_lr": settings.backbone_lr, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    return Plan("Finetuning the backbone", optimizer, lambda step: schedule.rate(step, warm_up=_WARM_UP), True)


def scratch_plan(classifier: Classifier, settings: FinetuneSettings, schedule: Schedule) -> Plan:
    """Train everything at one rate, which falls to a tenth at each drop."""
    assert settings.epochs
    groups = [{"params": list(classifier.parameters()), "full_lr": settings.backbone_lr}]
    optimizer: torch.optim.Optimizer
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=_MOMENTUM, weight_decay=settings.scratch_decay, fused=True)
        # The fused step would leave this uninitialised if the loss scaler skipped the first update.
        for parameter in classifier.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    else:
        optimizer = torch.optim.Adam(groups, weight_decay=settings.scratch_decay, fused=True)
    shares = _USUAL_DROPS if settings.lr_drops is None else [epoch / settings.epochs for epoch in settings.lr_drops]
    drops = [round(share * schedule.steps) for share in shares]
    return Plan("Training the backbone", optimizer, lambda step: 0.1 ** sum(step >= drop for drop in drops), False)
