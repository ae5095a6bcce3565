"""The loss of each method."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rlle.core.heads import Heads
from rlle.core.repulsion import repulsion, repulsion_at, squared_distances
from rlle.errors import RlleError
from rlle.runtime.ranks import Ranks
from rlle.settings import Method, RepulsionSpace

_PRIOR_DEVIATION = 2.0
EXAMPLE_WEIGHT = 0.03
_LOGIT_WEIGHT = 1.0
_LEAST_LOGIT_VARIANCE = 0.1


@dataclass(frozen=True)
class Objective:
    """mean_i [ CE(f_i(x), y) + weight * log sum_j k(u_i, stopgrad(u_j)) ], after Steger et al., arXiv 2412.15758.

    The particle u_i is head i's outputs on the repulsion images for `fs-rlle`, and its parameters for `rlle`.

    With `exposure`, the heads' mean must also be unsure on those images, as in outlier exposure (Hendrycks et al.,
    2019). The kernel makes them get there by disagreeing.
    """

    method: Method
    weight: float
    space: RepulsionSpace = "probabilities"
    exposure: float = 0.0

    def __call__(
        self,
        heads: Heads,
        logits: Tensor,
        targets: Tensor,
        shard: "BatchShard | None" = None,
        *,
        examples: int = 0,
        kept: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of one batch.

        Args:
            heads: What gave the logits.
            logits: [batch, heads, classes], of the training images, the repulsion images, and then the examples.
            targets: The training images' classes [images], or probabilities [images, classes].
            shard: Says that this is one rank's part of a batch. The mean of the ranks' gradients is the whole batch's.
            examples: How many examples of unknowns end the batch. They get their own kernel, with a greater weight.
            kept: Says that `heads` holds several ensembles, one after another. Each counts only the rows that this
                marks, [batch, ensembles], and the result is the sum of their losses.
        """
        ensembles = () if kept is None else (kept.shape[1],)
        logits = torch.unflatten(logits, 1, (*ensembles, -1))  # [batch(, ensembles), heads, classes]
        labelled = slice(len(targets))
        loss = self._nll(logits[labelled], targets, None if kept is None else kept[labelled])
        if shard:
            loss = loss * shard.weight_of(len(targets))
        if self.method == "rlle":
            parameters = torch.cat([heads.weight.flatten(1), heads.bias], dim=1)
            particles = torch.unflatten(parameters, 0, (*ensembles, -1))
            return loss + self.weight * repulsion_at(squared_distances(particles)).sum()
        if self.method != "fs-rlle":
            return loss
        first_example = len(logits) - examples
        terms = [(self.weight, slice(len(targets), first_example))]
        if examples or (shard and shard.examples):
            terms.append((EXAMPLE_WEIGHT, slice(first_example, len(logits))))
        for weight, rows in terms:
            if shard or rows.stop > rows.start:  # Every rank joins the exchange, even one that has no such rows.
                loss = loss + weight * self._repulsion(logits[rows], None if kept is None else kept[rows], shard)
        if self.exposure and len(logits) > len(targets):
            rows = slice(len(targets), len(logits))
            share = shard.ranks.count * len(logits[rows]) / (shard.unlabelled + shard.examples) if shard else 1
            loss = loss + self.exposure * share * _exposure(logits[rows], None if kept is None else kept[rows])
        return loss

    def _nll(self, logits: Tensor, targets: Tensor, kept: Tensor | None) -> Tensor:
        by_head = logits.flatten(1, -2)  # [images, all heads, classes]
        targets = targets[:, None].expand(-1, by_head.shape[1], *targets.shape[1:])
        losses = cross_entropy(by_head.flatten(0, 1), targets.flatten(0, 1), reduction="none")
        if kept is None:
            return losses.mean()
        shares = kept / kept.sum(0).clamp_min(1)
        return (losses.view(logits.shape[:-1]).mean(2) * shares).sum()

    def _repulsion(self, logits: Tensor, kept: Tensor | None, shard: "BatchShard | None") -> Tensor:
        outputs = logits.softmax(-1) if self.space == "probabilities" else logits
        if kept is not None:
            outputs = outputs * kept[:, :, None, None]
        distances = squared_distances(outputs.movedim(0, -2).flatten(-2))  # [(ensembles,) heads, heads]
        if shard:  # The kernel spans the whole batch.
            return shard.ranks.count * repulsion_at(shard.ranks.all_reduce(distances))
        return repulsion_at(distances).sum()


def _exposure(logits: Tensor, kept: Tensor | None) -> Tensor:
    """Return the images' mean KL(uniform || the heads' mean), for logits [images(, ensembles), heads, classes]."""
    heads, classes = logits.shape[-2:]
    log_mean = logits.log_softmax(-1).logsumexp(-2) - math.log(heads)
    divergences = -log_mean.mean(-1) - math.log(classes)
    return divergences.mean() if kept is None else (divergences * kept / kept.sum(0).clamp_min(1)).sum()


class BranchObjective(Objective):
    """The same for a branch, whose targets are the network's own outputs. Labels play no part.

    The logits are [batch, 1 + heads, classes], with the network's first. The heads' mean also follows those logits
    themselves. That keeps what the network knows of the classes that it did not choose.
    """

    def __call__(
        self,
        heads: Heads,
        logits: Tensor,
        targets: Tensor,
        shard: "BatchShard | None" = None,
        *,
        examples: int = 0,
        kept: Tensor | None = None,
    ) -> Tensor:
        own = logits[: len(targets), 0].detach()
        loss = super().__call__(heads, logits[:, 1:], own.softmax(1), shard, examples=examples)
        # Each image by its own spread, so that the ranks' parts add up.
        errors = (logits[: len(targets), 1:].mean(1) - own).var(1) / own.var(1).clamp_min(_LEAST_LOGIT_VARIANCE)
        share = shard.weight_of(len(targets)) if shard else 1
        return loss + _LOGIT_WEIGHT * errors.mean() * share


class GaussianObjective(Objective):
    """The same for regression: outputs are [batch, heads, 2, targets], of standardised targets."""

    def _nll(self, logits: Tensor, targets: Tensor, kept: Tensor | None) -> Tensor:
        mean, variance = logits.unbind(2)
        return (variance.log() + (targets[:, None] - mean).square() / variance).sum(2).mean() / 2

    def _repulsion(self, logits: Tensor, kept: Tensor | None, shard: "BatchShard | None") -> Tensor:
        # Means have no bound. Without a prior, and with one kernel for the batch, they would diverge in one corner
        # of the box, and agree in the rest.
        means = logits[:, :, 0]
        prior: Tensor = (means / _PRIOR_DEVIATION).square().sum(2).mean() / 2
        return prior + torch.vmap(repulsion)(means).mean()


@dataclass(frozen=True)
class BatchShard:
    """Describes a batch that is one rank's shard of a larger one. The counts are those of the whole batch."""

    ranks: Ranks
    labelled: int
    examples: int = 0
    unlabelled: int = 0

    def weight_of(self, own_labelled: int) -> float:
        """Return the weight of a mean over this rank's training images, of which the ranks may have unequal numbers."""
        return self.ranks.count * own_labelled / self.labelled


class DivergenceCheck:
    """Stops a run whose loss is no longer a number, or has grown far beyond the first one."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._limit: float | None = None

    def __call__(self, loss: Tensor, step: int) -> None:
        """Waits for the device, so call it only now and then."""
        value = loss.item()
        self._limit = self._limit or 10 * abs(value) + 100
        if not math.isfinite(value) or value > self._limit:
            raise RlleError(f"Training diverged: the loss is {value:.3g} at step {step}. {self._advice}")
