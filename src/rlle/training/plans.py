"""The ways in which a backbone is optimised."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlle.config import FinetuneSettings
from rlle.models.ensemble import Classifier
from rlle.training.schedule import Schedule

_WARM_UP = 0.1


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
