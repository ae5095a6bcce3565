"""Keep freed memory for the next batch.

glibc gives large blocks back to the system at once, so each batch would fault its activations in again, page by page.
That is a tenth of a ResNet's time on a CPU.
"""

import ctypes
import os
import platform
from functools import cache

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # From malloc.h.
_SETTINGS = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 256 << 20, _TOP_PAD: 64 << 20}


@cache
def keep_freed_memory() -> None:
    """Acts on the whole process, so whoever has set a MALLOC_ variable keeps their choice."""
    chosen = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        for parameter, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)
