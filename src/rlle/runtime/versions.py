"""Identify the code that computes something, so that a stored result can't outlive it."""

import hashlib
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


@cache
def code_digest(patterns: tuple[str, ...], libraries: tuple[str, ...] = ()) -> str:
    """Digest the package's source files that match the `patterns`, and the versions of the `libraries`."""
    digest = hashlib.sha256(" ".join(map(_version, libraries)).encode())
    for path in sorted(path for pattern in patterns for path in _PACKAGE.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "absent"
