"""Why an image got its novelty: the parts of the score and, for a `local` model, where the picture is strange."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.core.novelty import FUSIONS, PARTS, names_of
from rlle.core.prediction import Prediction
from rlle.inference.heat_maps import bank_heat_maps, over_picture

# Each phrase is completed by a share of the calibration images.
REASONS = {
    "disagreement": "The heads disagree more than on",
    "boundary": "Nearer to a border between classes than",
    "isolation": "Less like any one class than",
    "distance": "Further from all training images than",
    "doubt": "The heads are less sure than on",
    "margin": "Its best class stands out less than on",
    "resemblance": "More like your examples of unknowns than",
    "patches": "Has a stranger spot than",
    "total": "The prediction is less certain than on",
}
_HEAT_DIGITS = 3


@dataclass(frozen=True)
class Part:
    """One term of an image's novelty."""

    name: str
    """A key of `REASONS`."""
    contribution: float
    """What it adds to the novelty. An image's contributions sum to its novelty."""
    exceeds: float | None
    """The share of the calibration images on which this part is lower. None if the model has no calibration."""


@dataclass(frozen=True)
class Explanation:
    parts: list[Part]
    """The largest contribution comes first."""
    heat: np.ndarray | None = None
    """Float32 [rows, columns] from 0 to 1, to be stretched over the whole picture. None unless the model is `local`."""

    def to_dict(self) -> dict[str, Any]:
        """Return it in JSON's types."""
        heat = None if self.heat is None else self.heat.astype(float).round(_HEAT_DIGITS).tolist()
        return {"parts": [asdict(part) for part in self.parts], "heat": heat}


def novelty_parts(checkpoint: Checkpoint, prediction: Prediction) -> list[list[Part]]:
    """Split each image's novelty into its parts. Those that are the same for all images are left out.

    Args:
        checkpoint: The model, whose calibration says what is usual.
        prediction: What that model made of the images.
    """
    calibration = checkpoint.calibration
    fusion = FUSIONS.get(checkpoint.novelty)
    if fusion is None:
        names = ["disagreement" if checkpoint.novelty == "epistemic" else "total"]
        evidence = prediction.novelty[:, None]
        contributions = evidence
        usual = calibration.scores["novelty"][:, None] if calibration else None
    else:
        assert calibration and calibration.scales and calibration.evidence and prediction.evidence
        standard = calibration.scales.standardised(prediction.evidence)
        reference = calibration.scales.standardised(calibration.evidence)
        sums = fusion.contributions(standard)  # [images, sums, parts]
        contributions = sums[torch.arange(len(sums)), sums.sum(2).argmax(1)]
        names = names_of(standard.parts)
        evidence = standard.parts
        usual = reference.parts
        if fusion.sees_patches:
            assert standard.patches and reference.patches
            names.append("patches")
            contributions = torch.column_stack([contributions, standard.patches.contribution()])
            evidence = torch.column_stack([evidence, standard.patches.strangeness])
            usual = torch.column_stack([usual, reference.patches.strangeness])
    shares = None
    if usual is not None:
        ranked = usual.T.contiguous().sort().values
        shares = (torch.searchsorted(ranked, evidence.T.contiguous()).T.double() / len(usual)).tolist()
    meaningless = _meaningless_parts(checkpoint)
    explained = []
    for row, values in enumerate(contributions.tolist()):
        parts = [
            Part(name, values[column], shares[row][column] if shares else None)
            for column, name in enumerate(names)
            if name not in meaningless
        ]
        explained.append(sorted(parts, key=lambda part: -part.contribution))
    return explained


def heat_of(
    checkpoint: Checkpoint, prediction: Prediction, distances: Tensor | None, sizes: Sequence[tuple[int, int]]
) -> list[np.ndarray | None]:
    """Return each image's heat map over its whole picture, or None for each if the model is not `local`.

    Args:
        checkpoint: The model.
        prediction: What it made of the images.
        distances: Those of their patches to its bank, [images, rows, columns, sections].
        sizes: The pictures' widths and heights.
    """
    if not checkpoint.sees_patches:
        return [None] * len(sizes)
    scales = checkpoint.calibration.scales if checkpoint.calibration else None
    evidence = prediction.evidence
    assert distances is not None and evidence and evidence.patches and scales and scales.patches
    maps = bank_heat_maps(distances, evidence.patches.sections, scales.patches.at(evidence.clusters))
    preprocessing = checkpoint.classifier.preprocessing
    return [over_picture(heat, preprocessing, size).numpy() for heat, size in zip(maps, sizes, strict=True)]


def _meaningless_parts(checkpoint: Checkpoint) -> set[str]:
    heads = checkpoint.classifier.heads
    fusion = FUSIONS.get(checkpoint.novelty)
    unused = {*PARTS, "resemblance"} - fusion.parts(with_examples=checkpoint.has_examples) if fusion else set()
    if not checkpoint.kind.tells_classes_apart:
        return unused | {"disagreement", "boundary"}
    return unused | {"disagreement"} if heads.count == 1 else unused
