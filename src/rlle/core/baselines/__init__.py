"""Other people's OOD scores, on the same features as ours. Each rises with strangeness."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlle.core.baselines import distances, laplace, logits
from rlle.core.baselines.reference import Reference, Scorer

BASELINES: dict[str, Callable[[Reference], Scorer]] = {
    "max_softmax": logits.max_softmax,
    "max_logit": logits.max_logit,
    "entropy": logits.entropy,
    "energy": logits.energy,
    "ddu": distances.ddu,
    "ddu_diagonal": distances.ddu_diagonal,
    "laplace": laplace.laplace,
    "mahalanobis": distances.mahalanobis,
    "knn": distances.knn,
    "vim": distances.vim,
    "fdbd": logits.fdbd,
}
WITHOUT_TRAINING_IMAGES = ("max_softmax", "max_logit", "entropy", "energy")

_IMAGES_AT_ONCE = 512


def fit_baseline(name: str, reference: Reference) -> Scorer:
    """Return the function from features [images, features] to float64 scores [images]."""
    scorer = BASELINES[name](reference)

    def in_chunks(features: Tensor) -> Tensor:
        return torch.cat([scorer(chunk.double()) for chunk in features.split(_IMAGES_AT_ONCE)])

    return in_chunks
