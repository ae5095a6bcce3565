"""Training images that will be learnt badly, or can't be learnt at all."""

import re
from collections import Counter, defaultdict
from typing import TypeVar

from rlle.data.addresses import EXACT
from rlle.data.items import Item
from rlle.data.names import canonical
from rlle.data.reading import Images
from rlle.errors import InputError, listing
from rlle.runtime.events import log

AnyImages = TypeVar("AnyImages", bound=Images)

_FEW_IMAGES = 2


def warn_of_thin_classes(counts: Counter[str]) -> None:
    few = sorted(name for name, count in counts.items() if count <= _FEW_IMAGES)
    if few:
        log.warning("These classes have only one or two images, and will be learnt poorly: %s.", listing(few))


def without_contradictions(images: AnyImages) -> AnyImages:
    """Leave out a file that lies in two class folders. A table's several labels for one image are votes, and stay."""
    paths: dict[tuple[bytes, str], dict[str, str]] = defaultdict(dict)
    for digest, item in zip(images.digests, images.items, strict=True):
        above = _above_its_class(item)
        if above is not None:
            paths[digest, above].setdefault(canonical(item.label or ""), item.path)
    twice = {digest: by_label for (digest, _), by_label in paths.items() if len(by_label) > 1}
    if not twice:
        return images
    shown = listing((" = ".join(by_label.values()) for by_label in twice.values()), 3)
    kept = images.where([digest not in twice for digest in images.digests])
    if not len(kept):
        raise InputError(f"Every image lies in two class folders: {shown}. Keep one of each.")
    log.warning(
        "Leaving out %d images that lie in two class folders: %s. Keep one of each or, to count both labels, end the "
        "source's name with %s.",
        len(twice),
        shown,
        EXACT,
    )
    return kept


def _above_its_class(item: Item) -> str | None:
    """Return the folder that holds an image's class folder; None if its label does not come from a folder."""
    folders = re.split(r"[/\\#]", item.path)[:-1]
    return "/".join(folders[: folders.index(item.label)]) if item.label and item.label in folders else None
