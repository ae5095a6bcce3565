"""Files from Hugging Face, through its own client and cache."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from huggingface_hub import constants, errors, get_session, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from rlle.errors import InputError, first_line, is_disk_full
from rlle.runtime import downloads
from rlle.runtime.downloads import UnavailableError, download_path, download_policy, has_checksum
from rlle.runtime.files import cache_folder


class MissingFileError(InputError):
    """A repository or a folder has none of the files that were asked for."""


def hub_file(repository: str, names: Sequence[str], *, kind: str = "model", pinned: str = "") -> Path:
    """Return the first of `names` that `owner/name[@revision]` holds. A cached file needs no network.

    `pinned` is the commit to take if `repository` names none. It is no part of the folder for files placed by hand.
    """
    repo_id, _, revision = repository.partition("@")
    revision = revision or pinned
    try:
        validate_repo_id(repo_id)
    except errors.HFValidationError as error:
        raise InputError(f"'{repository}' is no folder and no Hugging Face name. Write owner/name.") from error
    cache = cache_folder() / "hub" if os.environ.get("RLLE_CACHE") else None
    by_hand = [download_path(repository.replace("/", "--"), name) for name in names]
    for name, placed in zip(names, by_hand, strict=True):
        if placed.is_file():
            return placed
        if isinstance(cached := try_to_load_from_cache(repo_id, name, cache, revision or None, kind), str):
            return Path(cached)

    def unavailable(reason: str) -> UnavailableError:
        url = hf_hub_url(repo_id, names[0], repo_type=kind, revision=revision or None)
        advice = f"Get {url} another way and save it as {by_hand[0]}."
        return UnavailableError(f"Can't download {repository} from Hugging Face: {reason}", advice)

    if obstacle := _obstacle():
        raise unavailable(obstacle)
    for name in names:
        try:
            path = Path(hf_hub_download(repo_id, name, revision=revision or None, repo_type=kind, cache_dir=cache))
        except errors.RemoteEntryNotFoundError:
            continue
        except errors.GatedRepoError as error:
            raise unavailable("it is gated, so accept its terms there and set HF_TOKEN") from error
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise InputError(
                f"Hugging Face has no {kind} '{repository}'. Check the name, or set HF_TOKEN if it is private."
            ) from error
        except Exception as error:  # The client's HTTP library, and so its errors, vary with its version.
            if is_disk_full(error) or isinstance(error, PermissionError):
                raise
            raise unavailable(first_line(error.__cause__ or error)) from error
        if not _is_sound(path):
            path.resolve().unlink()
            path.unlink()
            raise unavailable("what arrived has the wrong checksum")
        return path
    raise MissingFileError(f"{repository} on Hugging Face has no {' or '.join(names)}. Is it the right kind of {kind}?")


def folder_file(folder: str, names: Sequence[str]) -> Path:
    """Return the first of `names` in a folder that is laid out like a repository."""
    if not Path(folder).expanduser().is_dir():
        raise InputError(f"There is no folder {folder}. Check the path.")
    for name in names:
        if (path := Path(folder).expanduser() / name).is_file():
            return path
    raise MissingFileError(f"{folder} has no {' or '.join(names)}. Name a folder that holds a whole saved model.")


def revision_of(path: Path) -> str | None:
    """Return the commit of a file that `hub_file` downloaded. That of a file that was placed by hand is not known."""
    found = re.search(r"/snapshots/([0-9a-f]{40})/", path.as_posix())
    return found[1] if found else None


def _is_sound(path: Path) -> bool:
    """The client names a large file after its SHA-256, but checks only its size."""
    digits = path.readlink().name if path.is_symlink() else ""
    return not re.fullmatch("[0-9a-f]{64}", digits) or has_checksum(path, f"sha256:{digits}")


def _obstacle() -> str | None:
    """Say why the hub can't be used. Asking first saves the minutes that its client spends on retries."""
    if download_policy() == "none":
        return "RLLE_DOWNLOAD=none does not allow it"
    try:
        probe = partial(get_session().head, constants.ENDPOINT, follow_redirects=False)
        downloads.within_deadline(probe, downloads.STALL_SECONDS)
    except Exception as error:
        return first_line(error)
    return None
