"""What several corruptions are made of. Pictures are float arrays [height, width, channels]."""

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import fft, ndimage

_CIFAR_SIDE = 32


def unit(picture: np.ndarray) -> float:
    """Return how many of this picture's pixels stand for one pixel of CIFAR."""
    return float(min(picture.shape[:2]) / _CIFAR_SIDE)


def smooth(picture: np.ndarray, deviation: float) -> np.ndarray:
    return np.asarray(ndimage.gaussian_filter(picture, (deviation, deviation, 0), mode="nearest"))


def convolve(picture: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Take the weighted mean under a square kernel with an odd side, repeating the picture's edge."""
    reach = len(kernel) // 2
    padded = np.pad(picture, ((reach, reach), (reach, reach), (0, 0)), mode="edge")
    shape = [fft.next_fast_len(side, real=True) for side in padded.shape[:2]]
    weights = fft.rfft2((kernel / kernel.sum()).astype(np.float32), shape)[..., None]
    full = fft.irfft2(fft.rfft2(padded, shape, axes=(0, 1)) * weights, shape, axes=(0, 1))
    return np.asarray(full[2 * reach : padded.shape[0], 2 * reach : padded.shape[1]])


def streak(picture: np.ndarray, deviation: float, degrees: float) -> np.ndarray:
    """Smear along one direction, with weights that fall off as half a bell curve."""
    reach = int(np.ceil(3 * deviation))
    distance = np.linspace(0, reach, 8 * reach + 1)
    rows, columns = (reach + np.rint(distance * wave(np.radians(degrees))).astype(int) for wave in (np.sin, np.cos))
    kernel = np.zeros((2 * reach + 1, 2 * reach + 1))
    np.add.at(kernel, (rows, columns), np.exp(-0.5 * (distance / deviation) ** 2))
    return convolve(picture, kernel)


def random_field(picture: np.ndarray, rng: Generator, grain: float) -> np.ndarray:
    """Return smooth noise [height, width, 1] of deviation about 1, whose blobs are some `grain` pixels wide."""
    height, width = picture.shape[:2]
    coarse = rng.standard_normal((int(height / grain) + 2, int(width / grain) + 2), np.float32)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))[..., None]


def as_image(picture: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint(255 * picture).astype(np.uint8))


def as_picture(image: Image.Image) -> np.ndarray:
    return np.asarray(image, np.float32) / 255
