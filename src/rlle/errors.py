"""Failures that have a message for the user. Anything else is a bug."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class RlleError(Exception):
    """A failure whose message says what went wrong and what to do."""

    exit_code = 4


class InputError(RlleError):
    """Wrong usage or unusable input. Nothing was written."""

    exit_code = 2


class EmptySourceError(InputError):
    """A source holds no image."""


class NewerFormatError(InputError):
    """A later release wrote the checkpoint."""


class DownloadError(RlleError):
    """A file could not be fetched, or `RLLE_DOWNLOAD` forbids it."""


class UnreadableImageError(RlleError):
    """One image could not be read. The message is the reason, without the path."""


def did_you_mean(name: str, known: Iterable[str], limit: int = 3) -> str:
    """Return a sentence, with a leading space, that offers names near `name`; empty if there are none."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    near = [by_folded[match] for match in get_close_matches(name.casefold(), by_folded, n=limit)]
    return f" Did you mean {' or '.join(near)}?" if near else ""


def listing(names: Iterable[str], limit: int = 5) -> str:
    """Join the first few names, and count the rest."""
    every = list(names)
    rest = f" and {len(every) - limit:,} more" if len(every) > limit else ""
    return ", ".join(every[:limit]) + rest


def first_line(error: BaseException) -> str:
    """Return a library's complaint, short enough to quote inside a message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:")[:200] if lines else type(error).__name__


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def missing_extra(purpose: str, extra: str, package: str) -> InputError:
    """Return the error for an optional dependency that is not installed."""
    return InputError(
        f"{purpose} needs the '{extra}' extra. Run `pip install {package}`, "
        f"or `pip install '.[{extra}]'` in rlle's source folder."
    )
