"""The scores of pytorch-ood, on the features that rlle sees."""

from collections.abc import Callable

import torch
from pytorch_ood import detector
from pytorch_ood.loss import OutlierExposureLoss
from torch import Tensor, nn
from torch.nn.functional import normalize

from rlle.finetuning.training.schedule import Schedule

Scorer = Callable[[Tensor], Tensor]


def pytorch_ood_scores(head: nn.Linear, features: Tensor, labels: Tensor) -> dict[str, Scorer]:
    """Return its detectors under the names of rlle's baselines."""
    identity, width = nn.Identity(), min(features.shape) // 2
    on_logits = {
        "max_softmax": detector.MaxSoftmax,
        "max_logit": detector.MaxLogit,
        "entropy": detector.Entropy,
        "energy": detector.EnergyBased,
    }
    on_features = {
        "knn": detector.KNN(identity, k=5),
        "vim": detector.ViM(identity, width, head.weight.detach(), head.bias.detach()),
        "fdbd": detector.fDBD(identity, head),
    }
    mahalanobis = detector.Mahalanobis(identity).fit_features(normalize(features), labels)
    return {
        **{name: torch.no_grad()(kind(head).predict) for name, kind in on_logits.items()},
        **{name: each.fit_features(features, labels).predict_features for name, each in on_features.items()},
        "mahalanobis": lambda batch: mahalanobis.predict_features(normalize(batch)),
    }


def linear_head(features: Tensor, labels: Tensor, seed: int, outliers: Tensor | None = None) -> nn.Linear:
    """Train one head on rlle's schedule: with pytorch-ood's loss if there are `outliers`."""
    torch.manual_seed(seed)
    head, extra = nn.Linear(features.shape[1], int(labels.max()) + 1), features[:0] if outliers is None else outliers
    loss = nn.CrossEntropyLoss() if outliers is None else OutlierExposureLoss()
    pool, targets = torch.cat([features, extra]), torch.cat([labels, torch.full((len(extra),), -1)])
    schedule = Schedule(len(features), [len(extra)] if len(extra) else [], 32, 3000, seed)
    optimizer = torch.optim.AdamW(head.parameters(), fused=True)
    for step, rows in enumerate(schedule.batches()):
        optimizer.param_groups[0]["lr"] = 1e-3 * schedule.rate(step)
        loss(head(pool[rows]), targets[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return head


def outlier_exposure(features: Tensor, labels: Tensor, outliers: Tensor, seed: int) -> Scorer:
    return torch.no_grad()(detector.MaxSoftmax(linear_head(features, labels, seed, outliers)).predict)
