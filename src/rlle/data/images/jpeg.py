"""The cheap way to decode an ordinary JPEG. It gives Pillow's pixels, and never holds the interpreter's lock."""

import numpy as np
import simplejpeg


def jpeg_pixels(data: bytes, size: tuple[int, int], *, is_reduced: bool) -> np.ndarray | None:
    """Return RGB [height, width, 3], or None for a file with any fault, which is Pillow's to forgive or to name.

    Args:
        data: A grey or RGB file.
        size: The width and height that Pillow would decode it at.
        is_reduced: That is less than the file's own size.
    """
    width, height = size if is_reduced else (0, 0)
    try:
        pixels: np.ndarray = simplejpeg.decode_jpeg(data, "RGB", min_width=width, min_height=height, strict=True)
    except ValueError:
        return None
    return pixels if pixels.shape[1::-1] == size else None
