"""Which model answers, and how a replaced model file takes over without a request being lost."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from rlle.runtime.events import log
from rlle.runtime.memory import return_freed_memory
from rlle.runtime.streams import thread_count
from rlle.server.monitoring import Metrics, reason_of
from rlle.server.served import ServedModel
from rlle.settings import model_path
from rlle.settings.serving import ServeSettings

# Requests wait for a new model until it has been loading for this long. Then the old one answers until it is ready.
PATIENCE_SECONDS = 5.0


class Models:
    """Holds the current model, and an earlier one until its requests end. All but loading is on the event loop."""

    def __init__(self, settings: ServeSettings, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._path = model_path(settings.model)
        self._stamp = _stamp(self._path)  # Before loading, or a replacement meanwhile would be missed.
        self.current = ServedModel(settings, metrics)
        self.current.batcher.warm_up()  # Only the first model does: requests wait for the later ones.
        self.error: str | None = None
        """Why the file that is there now does not serve."""
        self._retired: list[ServedModel] = []
        self._loading: asyncio.Task[None] | None = None
        self._patience_ends = 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.current.batcher.start()
        try:
            yield
        finally:
            if self._loading:
                await self._loading
            for model in (*self._retired, self.current):
                model.batcher.close()

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[ServedModel]:
        """Yield the model for all the images of one request."""
        self._look()
        patience = self._patience_ends - asyncio.get_running_loop().time()
        if self._loading and patience > 0:
            await asyncio.wait([self._loading], timeout=patience)
        model = self.current
        model.requests += 1
        try:
            yield model
        finally:
            model.requests -= 1

    async def tend(self) -> None:
        """Notice a new file although no request comes, and free the earlier models that nobody uses any more."""
        self._look()
        unused = [model for model in self._retired if not model.requests]
        if unused:
            self._retired = [model for model in self._retired if model.requests]
            await asyncio.to_thread(_free, unused)

    def _look(self) -> None:
        if self._settings.reload and not self._loading and _stamp(self._path) != self._stamp:
            self._patience_ends = asyncio.get_running_loop().time() + PATIENCE_SECONDS
            self._loading = asyncio.create_task(self._reload())

    async def _reload(self) -> None:
        try:
            # What was read from a file that changed meanwhile may be a mixture, so it does not count.
            while (stamp := _stamp(self._path)) != self._stamp:
                self._stamp = stamp
                outcome = await asyncio.to_thread(self._load)
                if _stamp(self._path) != stamp:
                    continue
                if isinstance(outcome, str):
                    self._refuse(outcome)
                else:
                    self._take_up(outcome)
        finally:
            self._loading = None

    def _load(self) -> ServedModel | str:
        """Return the model, which has scored a test image, or the reason why there is none."""
        thread_count()
        try:
            model = ServedModel(self._settings, self._metrics)
        except Exception as error:  # Whatever is wrong with the file, the old model must go on.
            return reason_of(error)
        if model.scorer.checkpoint.calibration is None and self.current.scorer.checkpoint.calibration is not None:
            return "It is not calibrated, so it would give no verdicts. Run `rlle finetune` on it first."
        return model

    def _refuse(self, reason: str) -> None:
        self._metrics.reloads.labels("failed").inc()
        if reason != self.error:  # A slow copy fails in the same way many times.
            log.warning("Still serving the model %s, because the new file can't be used. %s", self.current.id, reason)
        self.error = reason

    def _take_up(self, model: ServedModel) -> None:
        self.error = None
        if model.id == self.current.id:
            self._retired.append(model)
            return
        log.info("Now serving the model %s, in place of %s.", model.id, self.current.id)
        model.batcher.start()
        self._retired.append(self.current)
        self.current = model
        self._metrics.reloads.labels("loaded").inc()


def _stamp(path: Path) -> tuple[int, ...]:
    """Return what changes when a file is replaced or written to, or a link points elsewhere. Empty if it is gone."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _free(models: list[ServedModel]) -> None:
    while models:
        models.pop().batcher.close()
    gc.collect()  # A model and its batcher refer to each other.
    return_freed_memory()
