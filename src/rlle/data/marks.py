"""The `labels.csv` that the review page saves. Each row has the hash of the picture that the person saw."""

import re

from rlle.data.items import DIGEST_SIZE, Item
from rlle.data.sources.parse.columns import header_word
from rlle.errors import UnreadableImageError, listing
from rlle.runtime.events import log

HASH_COLUMN = "rlle_hash"
# The letter keeps a spreadsheet from taking a hash for a number.
_HASH = re.compile(rf"h([0-9a-f]{{{2 * DIGEST_SIZE}}})")


def written_hash(digest: bytes) -> str:
    return f"h{digest.hex()}"


def reviewed_digest(item: Item) -> bytes | None:
    match = _HASH.fullmatch((item.columns or {}).get(header_word(HASH_COLUMN), ""))
    return bytes.fromhex(match[1]) if match else None


def without_replaced(items: list[Item], source: str) -> list[Item]:
    """Leave out the files that hold another picture than the one that was marked, and the other pages of a TIFF."""
    others = {item for item in items if _is_another(item)}
    replaced = sorted(item.path for item in others if not getattr(item, "page", None))
    if replaced:
        log.warning("Leaving out the rows of %s whose files have changed since: %s.", source, listing(replaced, 10))
    return [item for item in items if item not in others] if others else items


def _is_another(item: Item) -> bool:
    digest = reviewed_digest(item)
    try:
        return digest is not None and item.digest() != digest
    except UnreadableImageError:  # It is named later.
        return False
