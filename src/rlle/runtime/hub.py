"""Files from Hugging Face, through its own client and cache."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants, errors, get_session, hf_hub_download, try_to_load_from_cache

from rlle.errors import InputError, first_line
from rlle.runtime.downloads import UnavailableError, download_policy, within_deadline
from rlle.runtime.events import log
from rlle.runtime.files import cache_folder


def hub_file(repository: str, names: Sequence[str], *, kind: str = "model") -> Path:
    """Return the first of `names` that `owner/name[@revision]` holds. A cached file needs no network."""
    repo_id, _, revision = repository.partition("@")
    cache = cache_folder() / "hub" if os.environ.get("RLLE_CACHE") else None
    try:
        for name in names:
            cached = try_to_load_from_cache(repo_id, name, cache, revision or None, kind)
            if isinstance(cached, str):
                return Path(cached)
    except ValueError as error:
        raise InputError(f"'{repository}' is not a Hugging Face name. Write owner/name.") from error

    def unavailable(reason: str) -> UnavailableError:
        advice = f"Fetch {names[0]} where there is a network, into the cache at {cache or constants.HF_HUB_CACHE}."
        return UnavailableError(f"Can't download {repository} from Hugging Face: {reason}", advice)

    if obstacle := _obstacle():
        raise unavailable(obstacle)
    for name in names:
        try:
            path = hf_hub_download(repo_id, name, revision=revision or None, repo_type=kind, cache_dir=cache)
        except errors.RemoteEntryNotFoundError:
            continue
        except errors.GatedRepoError as error:
            raise unavailable("it is gated, so accept its terms there and set HF_TOKEN") from error
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                f"Hugging Face has no {kind} '{repository}'. Check the name, or set HF_TOKEN if it is private."
            ) from error
        except Exception as error:  # The client's HTTP library, and so its errors, vary with its version.
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
                raise
            raise unavailable(first_line(error.__cause__ or error)) from error
        log.debug("Downloaded %s from %s.", name, repository)
        return Path(path)
    raise InputError(f"{repository} on Hugging Face has no {' or '.join(names)}. Is it the right kind of {kind}?")


def _obstacle() -> str | None:
    """Say why the hub can't be used. Asking first saves the minutes that its client spends on retries."""
    if download_policy() == "none":
        return "RLLE_DOWNLOAD=none does not allow it"
    try:
        within_deadline(lambda: get_session().head(constants.ENDPOINT, follow_redirects=False))
    except Exception as error:
        return first_line(error)
    return None
