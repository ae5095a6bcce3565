"""What runs inside a worker process."""

import logging
import os
import pickle
import threading
import time
import warnings
from dataclasses import dataclass, field, replace

from PIL import Image, ImageFile

from rlle.data.images.decoding import decoding_memory
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.loading.batches import Outcome, crop_into
from rlle.data.loading.threads import DecodingThreads
from rlle.runtime.memory import keep_freed_memory
from rlle.runtime.shared_arrays import Address

_WATCH_SECONDS = 0.5


@dataclass(frozen=True)
class Setup:
    preprocessing: Preprocessing
    threads: int
    parent: int
    # Pillow's settings for the whole process. With the parent's, a file gets the same row here as there.
    most_pixels: int | None
    loads_truncated: bool

    @classmethod
    def of_this_process(cls, preprocessing: Preprocessing, threads: int) -> "Setup":
        return cls(preprocessing, threads, os.getpid(), Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES)


@dataclass(frozen=True)
class Answer:
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    """By row. The parent decodes the rows that are missing."""
    warnings: dict[str, str] = field(default_factory=dict)
    """By topic, for the parent to say once."""


_preprocessing: Preprocessing
_threads: DecodingThreads


def prepare(setup: Setup) -> None:
    global _preprocessing, _threads
    threading.Thread(target=_end_with, args=(setup.parent,), daemon=True).start()
    _preprocessing = setup.preprocessing
    _threads = DecodingThreads(setup.threads)
    Image.MAX_IMAGE_PIXELS = setup.most_pixels
    ImageFile.LOAD_TRUNCATED_IMAGES = setup.loads_truncated
    # Large images go back to the parent, so that they all wait for its one budget.
    decoding_memory.refuse_all()
    keep_freed_memory()
    # Only the parent speaks. A fault that matters is an image's own error, or one of the answer's warnings.
    logging.disable()
    warnings.simplefilter("ignore")


def check_access(address: Address) -> None:
    """Raise unless this process can reach its parent's shared memory."""
    address.opened()


def decode(pickled_items: bytes, address: Address) -> Answer:
    """Write the items' crops into the shared array."""
    try:
        items = pickle.loads(pickled_items)
    except Exception:  # Such as an archive that has moved. The parent still has it open, or will say what is wrong.
        return Answer()
    pixels = address.opened()
    said: dict[str, str] = {}
    decoding = replace(_preprocessing.decoding(), said=said)

    def outcome_of(row: int) -> Outcome | None:
        try:
            return crop_into(pixels[row], items[row], _preprocessing, decoding)
        except MemoryError:
            return None

    outcomes = _threads.start(outcome_of, range(len(items)))()
    return Answer({row: outcome for row, outcome in enumerate(outcomes) if outcome is not None}, said)


def _end_with(parent: int) -> None:
    """A parent that is killed can't end its workers."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)
