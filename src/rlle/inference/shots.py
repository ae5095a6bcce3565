"""Which images of a pool show the same thing: by the model's `--groups` rule, or else by their looks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rlle.core.copies import shot_groups
from rlle.data.groups import groups_where_named
from rlle.errors import UnreadableImageError
from rlle.inference.features import Features
from rlle.inference.scorer import Scorer

# Only the images that might be picked are decoded again.
_CANDIDATES_PER_PICK = 10
_FEWEST_CANDIDATES = 200
_MOST_CANDIDATES = 2000
_SIDE = 16


def groups_of_shots(images: Features, worth: Tensor, count: int, scorer: Scorer) -> list[str | int]:
    """Return each image's group: its name under the model's rule, or else a number that other shots of it share.

    Args:
        images: The pool.
        worth: What the pool will be ranked by, [images].
        count: How many images will be picked.
        scorer: The model.
    """
    record = scorer.checkpoint.training
    named = groups_where_named(images.items, record.groups if record else "")
    groups: list[str | int] = [group.hex() if group else row for row, group in enumerate(named)]
    wanted = min(max(_CANDIDATES_PER_PICK * count, _FEWEST_CANDIDATES), _MOST_CANDIDATES)
    ranked = worth.argsort(descending=True, stable=True).tolist()
    rows = [row for row in ranked if isinstance(groups[row], int)][:wanted]
    if not rows:
        return groups
    decoding = scorer.checkpoint.classifier.preprocessing.decoding()

    def tiny_picture(row: int) -> np.ndarray:
        try:
            picture = images.items[row].open(decoding)
        except UnreadableImageError:  # It has gone since it was scored. A blank picture matches no real one.
            picture = Image.new("L", (_SIDE, _SIDE))
        return np.asarray(picture.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)).ravel()

    with ThreadPoolExecutor(scorer.compute.workers) as pool:
        pictures = torch.from_numpy(np.stack(list(pool.map(tiny_picture, rows))))
    for row, number in zip(rows, shot_groups(images.values[rows], pictures), strict=True):
        groups[row] = rows[number]
    return groups
