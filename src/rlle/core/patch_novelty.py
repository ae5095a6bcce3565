"""What an image's strangest patches add to a `local` novelty. With z as their distance's standard score:

    4 z                 for a class that its patches tell from the others, or that is the only one
    4 max(0, z - 2.5)   for any other

Among whole objects, patches say little about the class, and at full weight would drown the parts that do.
Checkpoints were calibrated with this definition, so a change here needs a new name for the novelty.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlle.core.patch_bank import PatchBank

_WEIGHT = 4.0
_USUAL_SCORE = 2.5
LEAST_PATCH_DEVIATION = 1e-4
# Patches are decisive if they misrank few more pairs than the heads do. Among whole objects they misrank about 15%.
_LEAST_TOLERATED = 0.05
_MOST_TOLERATED = 0.25
_FEWEST_TO_JUDGE = 10


@dataclass(frozen=True)
class PatchEvidence:
    """How strange each image is for the class that it was given. Each tensor is [images]."""

    strangeness: Tensor  # float64
    sections: Tensor
    decisive: Tensor  # bool

    @classmethod
    def of(cls, bank: PatchBank, strangeness: Tensor, labels: Tensor) -> "PatchEvidence":
        """Pick from `strangeness` [images, sections] the column of the `bank` for each of the predicted `labels`."""
        sections = bank.section_of(labels)
        return cls(strangeness.gather(1, sections[:, None])[:, 0].double(), sections, bank.decisive[sections])

    @property
    def column(self) -> Tensor:
        return self.strangeness[:, None]

    def at(self, rows: Tensor) -> "PatchEvidence":
        return PatchEvidence(self.strangeness[rows], self.sections[rows], self.decisive[rows])

    def contribution(self) -> Tensor:
        """Return what the strangeness adds to the novelty, once it is in standard scores."""
        scores = self.strangeness
        return _WEIGHT * torch.where(self.decisive, scores, (scores - _USUAL_SCORE).clamp_min(0))


def decisive_sections(strangeness: Tensor, log_probs: Tensor, labels: Tensor | None) -> Tensor:
    """Mark the classes that their patches tell from the other classes nearly as well as the heads do, [sections].

    Args:
        strangeness: That of the calibration images, [images, sections].
        log_probs: The heads' predictions for them, [images, classes].
        labels: Their true classes, if they are known.
    """
    sections = strangeness.shape[1]
    classes = log_probs.shape[1]
    decisive = torch.full((sections,), classes == 1)
    if classes == 1 or sections != classes or labels is None:
        return decisive
    for label in range(classes):
        own = labels == label
        if own.sum() < _FEWEST_TO_JUDGE:
            continue
        if (~own).sum() < _FEWEST_TO_JUDGE:  # It is all but the only class.
            decisive[label] = True
        else:
            tolerated = _LEAST_TOLERATED + 2 * _misranked(-log_probs[:, label], own)
            decisive[label] = _misranked(strangeness[:, label], own) <= min(tolerated, _MOST_TOLERATED)
    return decisive


def _misranked(scores: Tensor, own: Tensor) -> float:
    """Return the share of pairs in which one of the class's `own` images scores no lower than another class's."""
    others = scores[~own].sort().values
    return float(torch.searchsorted(others, scores[own], right=True).double().mean() / len(others))
