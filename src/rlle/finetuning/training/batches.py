"""Each step's pixels and labels, on the device."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice, repeat

import numpy as np
import torch
from torch import Tensor

from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import Item
from rlle.data.loading.loader import Loader
from rlle.errors import RlleError
from rlle.finetuning.training.schedule import Schedule
from rlle.runtime.device import Compute, room_on, to_device
from rlle.runtime.events import progress
from rlle.runtime.ranks import ranks

_DECODED_AT_ONCE = 256


class BatchLoader:
    """A pool of images: the training images, then the repulsion images and the examples of unknowns.

    As much as fits is decoded once and stays on the device: all of it, else the repulsion images, which are slow to
    generate, else none. The rest is decoded ahead of each step.
    """

    def __init__(self, pool: Sequence[Item], labels: Tensor, preprocessing: Preprocessing, compute: Compute) -> None:
        self._pool = pool
        self._labels = labels
        self._loader = Loader.of(preprocessing, compute)
        self._compute = compute
        fitting = room_on(compute.device) // (3 * preprocessing.size[0] * preprocessing.size[1])
        if len(pool) <= fitting:
            self._first_resident = 0
        elif len(pool) - len(labels) <= fitting:
            self._first_resident = len(labels)
        else:
            self._first_resident = len(pool)
        resident = pool[self._first_resident :]
        self._resident = torch.empty(len(resident), *preprocessing.size, 3, dtype=torch.uint8, device=compute.device)
        if resident:
            parts = self._decoded(resident, _DECODED_AT_ONCE)
            with closing(parts), progress("Loading the images", len(resident)) as advance:
                for place, pixels in zip(self._resident.split(_DECODED_AT_ONCE), parts, strict=True):
                    place.copy_(pixels)
                    advance(len(pixels))

    def batches(self, schedule: Schedule, first: int = 0) -> Generator[tuple[Tensor, Tensor], None, None]:
        """From step `first` on, yield this rank's uint8 pixels [batch, height, width, 3] and the first ones' labels."""
        device = self._compute.device
        share = ranks().share

        def steps() -> Iterator[np.ndarray]:
            return (rows[share] for rows in islice(schedule.batches(), first, None))

        labelled = len(range(schedule.labelled)[share])
        streamed = int((next(schedule.batches())[share] < self._first_resident).sum())  # They come first in a batch.
        decoded = self._decoded((self._pool[row] for rows in steps() for row in rows[:streamed]), streamed)
        with closing(decoded):
            for rows, fresh in zip(map(torch.from_numpy, steps()), decoded if streamed else repeat(None), strict=False):
                pixels = self._resident.index_select(0, to_device(rows[streamed:] - self._first_resident, device))
                if fresh is not None:
                    pixels = torch.cat([to_device(fresh, device), pixels])
                yield pixels, to_device(self._labels[rows[:labelled]], device)

    def _decoded(self, items: Iterable[Item], size: int) -> Generator[Tensor, None, None]:
        with closing(self._loader.batches(items, size)) as batches:
            for batch in batches:
                for path, error in zip(batch.paths, batch.errors, strict=True):
                    if error:
                        raise RlleError(
                            f"{path} changed during training: {error}. Restore it, and run again with --resume."
                        )
                yield torch.from_numpy(batch.pixels)
