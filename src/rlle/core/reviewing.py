"""Which images a person's few answers are best spent on: those on which the verdict may be wrong.

The strangest images are nearly all caught already, so teaching them changes little. The mistakes lie around the
threshold: unknowns just below it, and false alarms just above.
"""

from typing import Literal

import torch
from torch import Tensor

Side = Literal["passed", "rejected", "strangest"]

# Of ten cards. A few of the strangest stay, so that a new kind of thing is seen.
_TURNS: tuple[Side, ...] = (
    "passed", "rejected", "strangest", "passed", "rejected", "passed", "passed", "rejected", "passed", "rejected",
)  # fmt: skip


def in_order_of_worth(novelty: Tensor, is_unknown: Tensor) -> list[tuple[int, Side]]:
    """Return every row, with the side that it is taken for. The sides take turns for as long as they last."""
    rising = novelty.argsort(stable=True)
    rejected = rising[is_unknown[rising]].tolist()
    queues = {
        "passed": iter(rising[~is_unknown[rising]].flip(0).tolist()),
        "rejected": iter(rejected),
        "strangest": reversed(rejected),
    }
    order: dict[int, Side] = {}
    while len(order) < len(novelty):
        for side in _TURNS:
            row = next((row for row in queues[side] if row not in order), None)
            if row is not None:
                order[row] = side
    return list(order.items())


def worth_of(order: list[tuple[int, Side]]) -> Tensor:
    """Return a number for each row, [images], which is highest for the first in `order`."""
    return -torch.tensor([row for row, _ in order]).argsort()
