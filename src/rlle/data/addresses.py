"""The syntax of a source: `PATH#column:split:exact`."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlle.data.sources.resolve.patterns import glob_matches

if TYPE_CHECKING:  # `--help` reads this module, and need not wait for the decoders.
    from rlle.data.sources.base import Split

# Paths stay strings here, to be reported as the user wrote them.
# ruff: noqa: PTH110

EXACT = ":exact"
SPLITS: dict[str, "Split"] = {"train": "train", "val": "val", "test": "test"}


@dataclass(frozen=True)
class Address:
    path: str
    """A path, a glob, or `-`."""
    choice: str | None
    split: "Split | None"
    exact: bool


def parse_address(text: str) -> Address:
    """A path that exists is taken whole, whatever marks it holds."""
    exact = text.endswith(EXACT) and not os.path.exists(text)
    if exact:
        text = text.removesuffix(EXACT)
    path, _, suffix = text.rpartition(":")
    split = None if os.path.exists(text) else SPLITS.get(suffix)
    if split is None:
        path = text
    holder, _, choice = path.rpartition("#")
    if choice and os.sep not in choice and holder and not _exists(path) and _exists(holder):
        return Address(holder, choice, split, exact)
    return Address(path, None, split, exact)


def _exists(text: str) -> bool:
    return os.path.exists(text) or bool(glob_matches(text))
