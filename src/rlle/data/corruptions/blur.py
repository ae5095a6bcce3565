"""A lens out of focus, or a camera that moves."""

import numpy as np
from numpy.random import Generator
from PIL import Image

from rlle.data.corruptions.filters import as_image, as_picture, convolve, smooth, streak, unit

_ZOOM_STEP = 0.01


def gaussian(picture: np.ndarray, rng: Generator, deviation: float) -> np.ndarray:
    return smooth(picture, deviation * unit(picture))


def defocus(picture: np.ndarray, rng: Generator, radius: float) -> np.ndarray:
    radius *= unit(picture)
    offsets = np.arange(-int(radius) - 1, int(radius) + 2)
    # A rim one pixel wide stands for the pixels that the disc covers in part.
    return convolve(picture, (radius + 0.5 - np.hypot(offsets[:, None], offsets)).clip(0, 1))


def motion(picture: np.ndarray, rng: Generator, deviation: float) -> np.ndarray:
    return streak(picture, deviation * unit(picture), rng.uniform(-45, 45))


def glass(picture: np.ndarray, rng: Generator, strength: tuple[float, int]) -> np.ndarray:
    """Blur, let each pixel take a neighbour's colour for some rounds, and blur again."""
    deviation, rounds = strength[0] * unit(picture), strength[1]
    height, width = picture.shape[:2]
    reach = max(1, round(deviation))
    picture = smooth(picture, deviation)
    for _ in range(rounds):
        rows, columns = np.indices((height, width)) + rng.integers(-reach, reach + 1, (2, height, width))
        picture = picture[rows.clip(0, height - 1), columns.clip(0, width - 1)]
    return smooth(picture, deviation)


def zoom(picture: np.ndarray, rng: Generator, largest: float) -> np.ndarray:
    image, size = as_image(picture), np.array(picture.shape[1::-1])
    factors = np.linspace(1, largest, round((largest - 1) / _ZOOM_STEP) + 1)
    total = picture.copy()
    for factor in factors:
        left, top = size * (1 - 1 / factor) / 2
        box = (left, top, image.width - left, image.height - top)
        total += as_picture(image.resize(image.size, Image.Resampling.BILINEAR, box))
    return np.asarray(total / (len(factors) + 1))
