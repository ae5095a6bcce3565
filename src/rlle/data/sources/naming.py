"""Names for sources, from `[NAME=]SRC`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rlle.config import PathLike
from rlle.errors import InputError


def named_sources(ood: Mapping[str, PathLike] | Sequence[PathLike] | PathLike) -> dict[str, PathLike]:
    if isinstance(ood, Mapping):
        return dict(ood)
    named: dict[str, PathLike] = {}
    for entry in [ood] if isinstance(ood, str | os.PathLike) else ood:
        text = os.fspath(entry)
        name, equals, source = text.partition("=")
        if not equals or not name or os.sep in name or os.path.lexists(text):
            name, source = _default_name(text), text
        if name in named:
            raise InputError(f"Two OOD sets are called '{name}'. Name them apart: --ood NAME={source}.")
        named[name] = os.path.expanduser(source)  # noqa: PTH111
    return named


def _default_name(text: str) -> str:
    """Return a folder's name or a file's stem. For a glob, it is the last folder before any wildcard."""
    if text == "-":
        return "stdin"
    path = Path(text.removeprefix("builtin:"))
    while not path.exists() and re.search(r"[*?\[]", str(path)):
        path = path.parent
    if path.is_dir():
        return path.name if path.name not in ("", "..") else path.resolve().name
    return path.stem.removesuffix(".tar")
