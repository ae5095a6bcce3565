"""The folder that `serve --keep` fills: unknown images, and in a subfolder some that were nearly unknown."""

import hashlib
import re
from pathlib import PurePath

from rlle.data.images.decoding import suffix_of
from rlle.data.items import Item
from rlle.runtime.events import log

DOUBTFUL_FOLDER = "doubtful"
_NAME_DIGITS = 32
KEPT_NAME = re.compile(rf"[0-9a-f]{{{_NAME_DIGITS}}}\.\w+")


def kept_name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_NAME_DIGITS] + suffix_of(data)


def without_doubtful(items: list[Item], source: str) -> list[Item]:
    """The doubtful images are mostly of known classes, so the whole folder gives only the others as unknowns."""
    paths = (PurePath(item.path) for item in items)
    are_doubtful = [path.parent.name == DOUBTFUL_FOLDER and bool(KEPT_NAME.fullmatch(path.name)) for path in paths]
    if all(are_doubtful) and DOUBTFUL_FOLDER in PurePath(source).parts:
        return items
    if any(are_doubtful):
        log.info("Leaving out the %d images in %s/, which were not unknown.", sum(are_doubtful), DOUBTFUL_FOLDER)
    return [item for item, is_doubtful in zip(items, are_doubtful, strict=True) if not is_doubtful]
