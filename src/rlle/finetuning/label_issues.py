"""Find wrong labels from out-of-fold predictions, by their self-confidence (Northcutt et al., 2021).

The predictions are those of the landmarks' kernel regression. Heads would learn the wrong labels by heart, and be
bent by them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rlle.core.calibration import fit_temperature, temper
from rlle.core.landmarks import find_landmarks
from rlle.data.labels import class_indices
from rlle.errors import InputError
from rlle.finetuning.data import folds_of
from rlle.finetuning.fit import landmark_sample
from rlle.inference.features import Features
from rlle.runtime.events import progress

_SEED = 0
_LOGITS_PER_UNIT = 8.0  # The regression's outputs lie from 0 to 1. The fitted temperature does the rest.


@dataclass(frozen=True)
class Suspects:
    """The most doubtful first."""

    rows: list[int]
    log_probs: Tensor  # [images, classes]


def rank_labels(images: Features, classes: list[str], groups: Mapping[bytes, bytes]) -> Suspects:
    """An image whose group is the whole of its class can't be predicted without it, and is left out."""

    def labels_of(some: Features) -> list[int]:
        return class_indices(some.items, classes, "") or []

    if not (folds := folds_of(images, labels_of(images), groups, _SEED)):
        raise InputError("There are too few different images to check one's label by the others.")
    sample, row_folds = (
        landmark_sample(images, classes, _SEED),
        torch.tensor([folds.get(d, -1) for d in images.digests]),
    )
    support, numbers = torch.zeros(len(images), len(classes), dtype=torch.float64), set(folds.values())
    with progress("Checking the labels", len(numbers), "folds") as advance:
        for fold in numbers:
            rest = sample.where([folds.get(digest) != fold for digest in sample.digests])
            landmarks = find_landmarks(rest.values, torch.tensor(labels_of(rest)), len(classes), _SEED, balanced=False)
            support[row_folds == fold] = landmarks.support(images.values[row_folds == fold]).double()
            advance(1)
    rows, labels = (row_folds >= 0).nonzero()[:, 0], torch.tensor(labels_of(images))
    rows = rows[support[rows, labels[rows]].argsort(stable=True)]
    logits = _LOGITS_PER_UNIT * support[rows]
    return Suspects(rows.tolist(), temper(logits, fit_temperature(logits, labels[rows])))
