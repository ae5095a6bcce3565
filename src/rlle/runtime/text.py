"""Text files as people's editors and spreadsheets save them."""

import codecs
from pathlib import Path

from rlle.errors import InputError, first_line

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, *, kind: str, limit: int) -> str:
    """Read UTF-8, UTF-16, UTF-32 or Windows-1252 text of at most `limit` bytes, with plain newlines."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Can't read the {kind} {path}: {first_line(error)}.") from error
    if len(data) > limit:
        raise InputError(f"{path} is over {limit >> 20} MiB, the limit for a {kind}. Is it the right file?")
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            # Ctrl-Z is the end-of-file mark that some Windows tools still append.
            return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"The {kind} {path} is not a text file. Save it as UTF-8 text.")


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return (encoding,)
    if b"\0" in data[:2]:
        return ("utf-16-be",) if data[0] == 0 else ("utf-16-le",)
    return ("utf-8", "cp1252")
