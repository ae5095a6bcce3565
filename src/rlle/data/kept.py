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
# A `#` follows the name of an archive, or comes before the number of a page.
_DOUBTFUL_PATH = re.compile(rf"(.*[/#])?{DOUBTFUL_FOLDER}/{KEPT_NAME.pattern}(#\d+)?", re.DOTALL)


def kept_name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_NAME_DIGITS] + suffix_of(data)


def without_doubtful(items: list[Item], source: str) -> list[Item]:
    """The doubtful images are mostly of known classes, so the whole folder gives only the others as unknowns."""
    are_doubtful = [bool(_DOUBTFUL_PATH.fullmatch(PurePath(item.path).as_posix())) for item in items]
    if all(are_doubtful) and DOUBTFUL_FOLDER in PurePath(source).parts[-2:]:  # The user named that very folder.
        return items
    if any(are_doubtful):
        log.info("Leaving out the %d images in %s/, which were not unknown.", sum(are_doubtful), DOUBTFUL_FOLDER)
    return [item for item, is_doubtful in zip(items, are_doubtful, strict=True) if not is_doubtful]
