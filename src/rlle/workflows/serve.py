"""`rlle serve`."""

from typing import Unpack

from rlle.errors import missing_extra
from rlle.runtime.events import log
from rlle.runtime.ranks import require_single_process
from rlle.settings.keywords import ServeOptions
from rlle.settings.serving import ServeSettings

_PACKAGES = "fastapi fastapi-offline prometheus-client python-multipart uvicorn"


def serve(**options: Unpack[ServeOptions]) -> None:
    """Give verdicts over HTTP, until Ctrl-C or SIGTERM. Running requests finish first.

    Args:
        **options: The options of `rlle serve`, with underscores for hyphens.
    """
    settings = ServeSettings.checked(options)
    require_single_process("serve")
    if "keep_limit" in settings.changed and not settings.keep:
        log.warning("Ignoring --keep-limit, which has no effect without --keep.")
    try:
        import python_multipart  # noqa: F401  # Starlette would miss it only at the first form.

        from rlle.server import app, listening
    except ModuleNotFoundError as error:
        raise missing_extra("`rlle serve`", "serve", _PACKAGES) from error
    with listening.bound(settings.host, settings.port) as listener:
        listening.run(app.create_app(settings), listener)
