"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from rlle import __version__
from rlle.data.images.formats import TIFF_SIGNATURES
from rlle.runtime.events import log
from rlle.runtime.memory import return_freed_memory
from rlle.server import pages
from rlle.server.admission import Admission, Ticket
from rlle.server.batching import Answer
from rlle.server.decoders import Decoders
from rlle.server.keeping import Keeper
from rlle.server.monitoring import Metrics, reason_of
from rlle.server.reloading import Models
from rlle.server.schema import MODEL_ID_HEADER, SCORE_REQUEST, SCORE_RESPONSES
from rlle.server.served import Result, ServedModel
from rlle.server.uploads import read_images, with_all_pages
from rlle.settings import model_path
from rlle.settings.serving import ServeSettings

TEND_SECONDS = 1.0
# Freed memory is returned after a quiet spell, and this often without one.
_RETURN_SECONDS = 10.0
_SWITCHES = {"true": True, "1": True, "": True, "false": False, "0": False}


def create_app(settings: ServeSettings) -> FastAPI:
    """Load the model, and return the application that serves it.

    Args:
        settings: The options of `rlle serve`.
    """
    service = _Service(settings)
    # This is FastAPI with its own copy of Swagger UI, which /docs would otherwise load from another host.
    app = FastAPIOffline(
        title="rlle",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        static_url=f"/{pages.STATIC_FOLDER}",
        servers=[{"url": "."}],  # Relative, as all links are, so that a proxy may add a prefix to the paths.
        lifespan=service.lifespan,
    )
    app.post("/score", responses=SCORE_RESPONSES, openapi_extra=SCORE_REQUEST)(service.score)
    described = {"/health": service.health, "/info": service.info, "/metrics": service.metrics}
    for path, route in (described | {"/": pages.home, "/docs": pages.api_docs}).items():
        app.get(path, include_in_schema=path in described)(route)
        app.head(path, include_in_schema=False)(route)
    return app


class _Service:
    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        self._metrics = Metrics()
        self._admission = Admission(settings)
        self._metrics.queue.set_function(lambda: self._admission.images + self._admission.uploads)
        self._keeper = None
        if settings.keep:
            self._keeper = Keeper(Path(settings.keep), settings.keep_limit, settings.false_alarm, self._metrics)
        self._models = Models(settings, self._metrics)
        self._decoders = Decoders(self._models.current.scorer.compute.workers, settings.max_pixels)
        self._worked_at = time.monotonic()

    @asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        with closing(self._decoders):
            async with self._models.running():
                tending = asyncio.create_task(self._tend())
                try:
                    yield
                finally:
                    tending.cancel()

    async def score(self, request: Request) -> Response:
        """Score one image, sent as the body, or several, sent as multipart `files`.

        An image that can't be read gets a row with an `error`.
        """
        started = time.perf_counter()
        try:
            with self._admission.ticket() as ticket:
                response = await self._rows(request, ticket)
            self._metrics.seconds.observe(time.perf_counter() - started)
        except HTTPException as refusal:
            response = _json({"detail": refusal.detail}, refusal.status_code)
            response.headers.update(refusal.headers or {})
        response.headers.setdefault(MODEL_ID_HEADER, self._models.current.id)
        self._metrics.requests.labels(response.status_code).inc()
        self._worked_at = time.monotonic()
        return response

    async def health(self) -> Response:
        """Answer 200 however full the queue is, and 503 while the model fails on every request."""
        failure = self._models.current.health.failure
        if failure:
            return _json({"status": "failing", "detail": failure}, 503)
        return JSONResponse({"status": "ok"})

    def info(self) -> Response:
        """Describe the model as `rlle info` does, with the server's `limits` and the `drift` of the latest images."""
        keep = self._keeper.describe() if self._keeper else None
        path = model_path(self._settings.model)
        error = self._models.error and self._models.error.replace(str(path), path.name)  # It names no folder.
        reload = {"error": error} if self._settings.reload else None
        return _json(self._models.current.describe() | {"keep": keep, "reload": reload})

    async def metrics(self) -> Response:
        """Count verdicts, requests and latency, in Prometheus's text format."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _rows(self, request: Request, ticket: Ticket) -> Response:
        explain = _is_on(request, "explain")
        wants_pictures = _is_on(request, "picture")
        items = await read_images(request, self._settings, ticket)
        if any(item.data.startswith(TIFF_SIGNATURES) for item in items):
            items = await asyncio.to_thread(with_all_pages, items, self._settings.max_queue)
        ticket.take_places(len(items))
        async with self._models.in_use() as model:
            try:
                work = model.answer(items, self._decoders, explain=explain, on_done=ticket.free_places)
                answers = await _unless_client_leaves(request, work)
                rows = [self._row(answer, explain=explain) for answer in answers]
                if wants_pictures:
                    pictures = await _unless_client_leaves(request, model.pictures(items, self._decoders))
                    rows = [row | {"picture": picture} for row, picture in zip(rows, pictures, strict=True)]
                response = _json(rows)
            except HTTPException:
                raise
            except Exception as error:
                raise _failure(model, error) from None
        if any(row.error is None for row, _ in answers):
            model.health.succeeded()
        if self._keeper:
            wanted = [
                (item.data, row) for item, (row, _) in zip(items, answers, strict=True) if self._keeper.wants(row)
            ]
            if wanted:
                await asyncio.to_thread(self._keeper.keep, wanted)
        response.headers[MODEL_ID_HEADER] = model.id
        return response

    def _row(self, answer: Answer, *, explain: bool) -> dict[str, Any]:
        score, explanation = answer
        row = score.to_dict(top_k=bool(self._settings.top_k))
        if explain:
            row["explanation"] = explanation.to_dict() if explanation else None
        return row

    async def _tend(self) -> None:
        returned_at = 0.0
        while True:
            await asyncio.sleep(TEND_SECONDS)
            await self._models.tend()
            await self._models.current.health.tend()
            now = time.monotonic()
            is_due = now - self._worked_at > TEND_SECONDS or now - returned_at > _RETURN_SECONDS
            # A decoder may outlast its request by some seconds.
            if is_due and returned_at < self._worked_at + _RETURN_SECONDS:
                returned_at = now
                await asyncio.to_thread(return_freed_memory)


def _is_on(request: Request, switch: str) -> bool:
    word = request.query_params.get(switch, "false")
    if word.lower() not in _SWITCHES:
        raise HTTPException(400, f"{switch} can't be {word!r:.80}. Use true or false.")
    return _SWITCHES[word.lower()]


async def _unless_client_leaves(request: Request, work: Coroutine[None, None, Result]) -> Result:
    """A client that gives up and sends again must not leave its first request in the queue."""
    answering = asyncio.create_task(work)
    leaving = asyncio.ensure_future(request.receive())  # After the body, no other message can come.
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise HTTPException(400, "The client left before the answer.")
        return answering.result()
    finally:
        answering.cancel()
        leaving.cancel()


def _failure(model: ServedModel, error: Exception) -> HTTPException:
    reason = reason_of(error)
    log.warning("A request failed: %s", reason)
    model.health.failed(reason)
    return HTTPException(500, reason, {MODEL_ID_HEADER: model.id})


def _json(content: Any, status: int = 200) -> Response:
    # ASCII, as the commands print it: a name that is not valid Unicode would make FastAPI's own encoder fail.
    return Response(json.dumps(content, allow_nan=False), status, media_type="application/json")
