"""One spelling for a name, without importing torch."""

import unicodedata


def canonical(name: str) -> str:
    """Spell a name one way: macOS stores an accent as a separate character, and pasting brings no-break spaces."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")
