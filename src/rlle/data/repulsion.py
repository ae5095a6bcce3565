"""The unlabelled images on which heads learn to disagree."""

import io
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from tempfile import gettempdir

import numpy as np
from PIL import Image

from rlle.data.images.pixels import Decoding
from rlle.data.images.textures import shuffle_patches, texture, white_noise
from rlle.data.items import Item, digest_of
from rlle.data.opening import builtin_name, open_source
from rlle.data.sources.base import Source
from rlle.errors import InputError, RlleError
from rlle.runtime.downloads import UnavailableError, short_deadline
from rlle.runtime.events import log
from rlle.runtime.temporary import NamelessFile

DEFAULT_REPULSION = ("builtin:generated", "builtin:patches")
_DEFAULT_GRID = 4
_LARGEST_GRID = 64
_FEWEST_MADE = 128
# Part of each made image's digest, from which the shuffles are drawn. Another value would change every model.
_DRAWING_VERSION = 1
# Ends each kept drawing. Where none has been written yet, the file has zeros.
_WHOLE = b"\x01"


@dataclass(frozen=True)
class SamplerInputs:
    """What a sampler needs to know of the run."""

    training: Sequence[Item]
    side: int
    limit: int
    seed: int
    images_per_made: int = 2
    read_again: bool = True
    """Whether the pixels are needed after their features, as they are while a backbone trains."""

    @property
    def numbers(self) -> range:
        """Number the images to generate: one for every `images_per_made` training images, within limits."""
        return range(min(self.limit, max(_FEWEST_MADE, len(self.training) // self.images_per_made)))

    def sample(self, items: Sequence[Item]) -> list[Item]:
        chosen = np.random.default_rng(self.seed).permutation(len(items))[: self.limit]
        return [items[index] for index in sorted(chosen)]


@dataclass(frozen=True)
class RepulsionSet:
    name: str
    """What was really used, after any fallback."""
    items: list[Item]


Sampler = Callable[[SamplerInputs], RepulsionSet]


class _Drawings:
    """Keeps numbered pictures in a nameless file, in up to a quarter of its disk's free space."""

    def __init__(self, side: int) -> None:
        self._side = side
        self._size = 3 * side * side + len(_WHOLE)
        self._room = shutil.disk_usage(gettempdir()).free // 4 // self._size
        self._file = NamelessFile()

    def get(self, number: int) -> Image.Image | None:
        record = self._file.read(number * self._size, self._size)
        is_whole = len(record) == self._size and record.endswith(_WHOLE)
        return Image.frombytes("RGB", (self._side, self._side), record) if is_whole else None

    def keep(self, number: int, picture: Image.Image) -> None:
        if number < self._room:
            with suppress(OSError, RlleError):  # It can be drawn again.
                self._file.write(number * self._size, io.BytesIO(picture.tobytes() + _WHOLE))


@dataclass(frozen=True, slots=True, eq=False)
class _DrawnItem(Item):
    """Drawn from its name, the same each time. The training seed has no part, so the cache serves every run."""

    draw: Callable[[np.random.Generator, int], Image.Image]
    side: int
    number: int
    drawings: _Drawings | None

    def open(self, decoding: Decoding) -> Image.Image:
        if self.drawings and (picture := self.drawings.get(self.number)):
            return picture
        picture = self.draw(np.random.default_rng(list(digest_of(self.path))), self.side)
        if self.drawings:
            self.drawings.keep(self.number, picture)
        return picture

    def digest(self) -> bytes:
        return digest_of(f"{self.path} {self.side} {_DRAWING_VERSION}")


@dataclass(frozen=True, slots=True, eq=False)
class _ShuffledItem(Item):
    original: Item
    grid: int
    side: int
    turn: int
    """Tells apart several shuffles of one original."""

    def open(self, decoding: Decoding) -> Image.Image:
        rng = np.random.default_rng(list(self.digest()))
        return shuffle_patches(self.original.open(decoding), rng, self.side, self.grid)

    def digest(self) -> bytes:
        return digest_of(f"patches {self.grid} {self.side} {self.turn} {_DRAWING_VERSION}", self.original.digest())


def _drawn(name: str, draw: Callable[[np.random.Generator, int], Image.Image]) -> Sampler:
    def sampler(inputs: SamplerInputs) -> RepulsionSet:
        drawings = _Drawings(inputs.side) if inputs.read_again else None
        items: list[Item] = [
            _DrawnItem(f"{name}#{number}", None, draw, inputs.side, number, drawings) for number in inputs.numbers
        ]
        return RepulsionSet(name, items)

    return sampler


def _patches(grid: int) -> Sampler:
    def sampler(inputs: SamplerInputs) -> RepulsionSet:
        order = np.random.default_rng(inputs.seed).permutation(len(inputs.training))
        items: list[Item] = []
        for number in inputs.numbers if inputs.training else ():
            turn, position = divmod(number, len(order))
            original = inputs.training[order[position]]
            items.append(_ShuffledItem(f"{original.path}#patches", None, original, grid, inputs.side, turn))
        return RepulsionSet(f"patches:{grid}", items)

    return sampler


def original_of(item: Item) -> bytes | None:
    """Return the digest of the training image that a repulsion image was made from, if it was."""
    return item.original.digest() if isinstance(item, _ShuffledItem) else None


def sampling_from(source: Source) -> Sampler:
    """Return the sampler that takes a random sample of a source's images."""
    items = list(source)
    return lambda inputs: RepulsionSet(source.name, inputs.sample(items))


def _textures() -> Sampler:
    try:
        with short_deadline():
            return sampling_from(open_source("builtin:dtd"))
    except UnavailableError as error:
        log.warning("Using generated textures in place of the Describable Textures (DTD). %s.", error.reason)
        return SAMPLERS["generated"]()


SAMPLERS: dict[str, Callable[[], Sampler]] = {
    "generated": partial(_drawn, "generated", texture),
    "noise": partial(_drawn, "noise", white_noise),
    "patches": partial(_patches, _DEFAULT_GRID),
    "textures": _textures,
    "train": lambda: lambda inputs: RepulsionSet("train", inputs.sample(inputs.training)),
}


def open_repulsion(text: str) -> Callable[[], Sampler]:
    """Check one `--repulsion` value now. Calling the result downloads and lists what it needs."""
    if (builtin := builtin_name(text, SAMPLERS)) is None:
        return partial(sampling_from, open_source(text, other_names=SAMPLERS))
    name, colon, argument = builtin.partition(":")
    if not colon:
        return SAMPLERS[name]
    if name != "patches":
        raise InputError(f"The repulsion source '{name}' takes nothing after a colon. Write {name}.")
    if not (argument.isdecimal() and 2 <= int(argument) <= _LARGEST_GRID):
        raise InputError(f"In '{text}', N is the number of tiles per side: use 2 to {_LARGEST_GRID}.")
    return partial(_patches, int(argument))
