"""The `labels.csv` that the review page saves. Each row has the hash of the picture that the person saw."""

import os
import re
from dataclasses import replace

from rlle.data.items import DIGEST_SIZE, Item
from rlle.data.sources.parse.columns import HASH_COLUMN, header_word
from rlle.data.sources.resolve.sheets import names_image
from rlle.errors import UnreadableImageError, listing
from rlle.runtime.events import log

HEADER = f"path,label,{HASH_COLUMN}"
# The letter keeps a spreadsheet from taking a hash for a number.
_HASH = re.compile(rf"h([0-9a-f]{{{2 * DIGEST_SIZE}}})")
# A name that is not UTF-8 has surrogates. The page writes those of a label as escapes.
_UNSPELLABLE = re.compile(r"[\0-\x1f\ud800-\udfff]")
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


def written_hash(digest: bytes) -> str:
    return f"h{digest.hex()}"


def written_path(path: str, digest: bytes) -> str:
    """Return the absolute path, or a stand-in if a table can't name that file. `teach` then goes by the hash."""
    path = os.path.abspath(path)  # noqa: PTH100
    if names_image(path) and not _UNSPELLABLE.search(path):
        return path
    # No file has this name, nor that of the part before a `#`.
    return f"{_UNSPELLABLE.sub('_', path).replace('#', '_')}.{digest.hex()[:8]}.png"


def reviewed_digest(item: Item) -> bytes | None:
    match = _HASH.fullmatch((item.columns or {}).get(header_word(HASH_COLUMN), ""))
    return bytes.fromhex(match[1]) if match else None


def without_replaced(items: list[Item], source: str) -> list[Item]:
    """Leave out the files that hold another picture than the one that was marked, and the other pages of a TIFF."""
    others = {item for item in items if _is_another(item)}
    kept = [_with_label_as_marked(item) for item in items if item not in others]
    found = set(map(reviewed_digest, kept))
    lost = {reviewed_digest(item): item.path for item in reversed(items) if item in others}
    replaced = sorted(path for digest, path in lost.items() if digest not in found)
    if replaced:
        log.warning("Leaving out the rows of %s whose files have changed since: %s.", source, listing(replaced, 10))
    return kept


def _with_label_as_marked(item: Item) -> Item:
    if not (item.label and reviewed_digest(item) and _ESCAPED_BYTE.search(item.label)):
        return item
    return replace(item, label=_ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), item.label))


def _is_another(item: Item) -> bool:
    digest = reviewed_digest(item)
    try:
        return digest is not None and item.digest() != digest
    except UnreadableImageError:  # It is named later.
        return False
