"""One loaded model, with all that is the model's own: its batches, its drift window and its description."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from rlle.checkpoints.names import without_paths
from rlle.data.items import BytesItem
from rlle.data.loading.batches import LoadedItem
from rlle.inference.rows import Score
from rlle.inference.scorer import Scorer
from rlle.reports.documents import describe_environment, describe_model, describe_targets
from rlle.reports.page.rendering import data_uri, thumbnail
from rlle.server.batching import Answer, Batcher
from rlle.server.decoders import Decoders
from rlle.server.monitoring import DriftWindow, Health, Metrics
from rlle.settings import ScorerSettings
from rlle.settings.serving import ServeSettings

Result = TypeVar("Result")

_LIMITS = {"max_body", "max_queue", "max_pixels", "drift_window"}
# A request's next images are decoded while the model works on the ones before, but no further ahead.
_GROUPS_AHEAD = 2
_PICTURE_SIDE = 320


class ServedModel:
    """Making one loads the model file, which takes seconds."""

    def __init__(self, settings: ServeSettings, metrics: Metrics) -> None:
        self.scorer = Scorer(**settings.model_dump(include=set(ScorerSettings.model_fields), exclude_unset=True))
        self.id = self.scorer.checkpoint.id
        self.health = Health(self.scorer)
        self.requests = 0
        """How many requests are using it."""
        self._window = DriftWindow(self.scorer, settings)
        self._metrics = metrics
        self.batcher = Batcher(self.scorer, self._record)
        self._description = {
            **describe_model(without_paths(self.scorer.checkpoint.metadata), Path(self.scorer.path.name)),
            "environment": describe_environment(self.scorer.compute),
            "targets": describe_targets(settings) | {"level": settings.level},
            "limits": settings.model_dump(include=_LIMITS) | {"batch_size": self.batcher.batch_size},
        }

    def describe(self) -> dict[str, Any]:
        """Return the model's part of `/info`. The drift test takes a moment."""
        return self._description | {"drift": self._window.drift()}

    async def answer(
        self, items: Sequence[BytesItem], decoders: Decoders, *, explain: bool, on_done: Callable[[int], None]
    ) -> list[Answer]:
        """Decode and score the images of one request. A lone request gets the batches that `score` would make.

        Args:
            items: The uploads.
            decoders: Where to decode them.
            explain: Whether to add explanations.
            on_done: Is told each number of images that have got their answers.
        """
        owner = object()
        preprocessing = self.scorer.checkpoint.classifier.preprocessing
        group_size = self.batcher.batch_size * self.batcher.streams
        scoring: deque[list[Future[Answer]]] = deque()
        answers: list[Answer] = []

        async def finish_oldest() -> None:
            group = await _results(scoring.popleft())
            answers.extend(group)
            on_done(len(group))

        try:
            for start in range(0, len(items), group_size):
                group = items[start : start + group_size]
                self.batcher.announce(owner, len(group))
                loaded = await _results([decoders.submit(owner, item, preprocessing) for item in group])
                scoring.append(self.batcher.submit(owner, loaded, explain=explain))
                while scoring and (len(scoring) == _GROUPS_AHEAD or all(each.done() for each in scoring[0])):
                    await finish_oldest()
            while scoring:
                await finish_oldest()
        finally:
            decoders.drop(owner)
            self.batcher.drop(owner)
        return answers

    async def pictures(self, items: Sequence[BytesItem], decoders: Decoders) -> list[str | None]:
        """Return each whole picture as this model decodes it. A browser can't show a TIFF, and shows 12 bits black."""
        owner = object()
        box = (_PICTURE_SIDE, _PICTURE_SIDE)
        whole = {"size": box, "resize": box, "framing": "squash", "interpolation": "bilinear"}
        preprocessing = self.scorer.checkpoint.classifier.preprocessing.model_copy(update=whole)
        pictures = []
        try:
            for item in items:
                (loaded,) = await _results([decoders.submit(owner, item, preprocessing)])
                pictures.append(await asyncio.to_thread(_in_its_own_shape, loaded))
        finally:
            decoders.drop(owner)
        return pictures

    def _record(self, batch: list[Score]) -> None:
        self._metrics.add(batch)
        self._window.add(batch)


def _in_its_own_shape(squashed: LoadedItem) -> str | None:
    if isinstance(squashed.outcome, str):
        return None
    width, height = (max(1, round(_PICTURE_SIDE * side / max(squashed.outcome))) for side in squashed.outcome)
    return data_uri(thumbnail(Image.fromarray(squashed.pixels).resize((width, height)), _PICTURE_SIDE), "jpeg")


async def _results(futures: Iterable[Future[Result]]) -> list[Result]:
    """Wait for all, and raise the first failure."""
    results = []
    for outcome in await asyncio.gather(*map(asyncio.wrap_future, futures), return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results
