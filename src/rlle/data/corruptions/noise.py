"""A sensor's noise, drawn for each pixel and channel."""

import numpy as np
from numpy.random import Generator


def gaussian(picture: np.ndarray, rng: Generator, deviation: float) -> np.ndarray:
    return np.asarray(picture + deviation * rng.standard_normal(picture.shape, np.float32))


def speckle(picture: np.ndarray, rng: Generator, deviation: float) -> np.ndarray:
    return np.asarray(picture * (1 + deviation * rng.standard_normal(picture.shape, np.float32)))


def shot(picture: np.ndarray, rng: Generator, photons_at_white: float) -> np.ndarray:
    return np.asarray(rng.poisson(picture * photons_at_white) / photons_at_white)


def impulse(picture: np.ndarray, rng: Generator, share: float) -> np.ndarray:
    draw = rng.random(picture.shape, np.float32)
    return np.where(draw < share, draw < share / 2, picture)
