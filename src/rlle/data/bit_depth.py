"""Find how many bits of their 16 a data set's images use."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rlle.data.items import Item
from rlle.data.pixels import bit_depth_for
from rlle.errors import UnreadableImageError

_MOST_INSPECTED = 1000


def detect_bit_depth(items: Sequence[Item], workers: int) -> int | None:
    """Return the smallest usual depth that holds the brightest pixel; None if no image is deep."""
    spread = items[:: -(-len(items) // _MOST_INSPECTED)]
    with ThreadPoolExecutor(workers) as pool:
        peaks = [peak for peak in pool.map(_peak, spread) if peak is not None]
    return bit_depth_for(max(peaks)) if peaks else None


def _peak(item: Item) -> float | None:
    try:
        return item.peak()
    except UnreadableImageError:  # It gets named when its features are computed.
        return None
