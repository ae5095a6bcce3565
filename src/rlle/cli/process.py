"""Settings that act on the whole process. The command makes them, and the library never does."""

import atexit
import gc
import logging
import warnings

from PIL import Image

from rlle.data.images.footprint import MAX_PIXELS
from rlle.runtime.memory import keep_freed_memory


def tune_process() -> None:
    keep_freed_memory()
    atexit.register(gc.freeze)  # Else the interpreter's exit would search a million of torch's objects.
    # The decoder checks its own limit, but Pillow checks WebP and GIF files before it can.
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    # These are about metadata. A fault that matters becomes the image's own error.
    warnings.filterwarnings("ignore", module=r"PIL\.\w+ImagePlugin", category=UserWarning)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
