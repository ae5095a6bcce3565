"""A model that is loaded once, and gives verdicts on any number of images."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Self, Unpack

import numpy as np
import torch
from torch import Tensor

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.metadata import Metadata, read_metadata
from rlle.checkpoints.storage import load_checkpoint
from rlle.core.baselines.scores import OodScore
from rlle.core.kinds import Kind
from rlle.core.prediction import Prediction
from rlle.core.verdicts import Decisions, Thresholds
from rlle.data.items import ImageLike, Item, item_of
from rlle.data.labels import label_tensor
from rlle.data.pages import pages_of
from rlle.data.reading import Images
from rlle.errors import InputError
from rlle.inference.encoder import PatchTap
from rlle.inference.explanation import Explanation, heat_of, novelty_parts
from rlle.inference.extractor import EncodedBatch, Extractor
from rlle.inference.features import Features
from rlle.inference.limits import thresholds_of, warn_of_limits, warn_of_precision
from rlle.inference.rows import Score, scored_rows
from rlle.runtime.device import choose_compute
from rlle.runtime.streams import PRODUCTS_FOR_ONE_THREAD, OneThread
from rlle.settings import ModelSettings, ScorerSettings, model_path
from rlle.settings.fields import PathLike, Settings
from rlle.settings.keywords import ScorerOptions

OWN_SCORES = ("novelty", "epistemic", "total")
_WORST_FIRST = (None, "unknown", "ambiguous", "ok")


@dataclass(frozen=True)
class ScoredImages:
    """A whole set of images with the model's results on them, as tensors for the metrics."""

    source: str
    items: list[Item]
    prediction: Prediction
    decisions: Decisions
    labels: Tensor | None
    baselines: dict[str, Tensor]
    trained_on: int | None = None
    """How many of them the model trained on; None if its checkpoint does not say."""

    @property
    def scores(self) -> dict[str, Tensor]:
        """The OOD scores that reports compare."""
        return {name: self.prediction.scores[name] for name in OWN_SCORES} | self.baselines

    @property
    def confidence(self) -> Tensor:
        return self.decisions.log_probs.amax(1).exp()

    @property
    def correct(self) -> Tensor | None:
        return None if self.labels is None else self.prediction.labels == self.labels

    @property
    def unknown(self) -> Tensor | None:
        return self._with_verdict("unknown")

    @property
    def ok(self) -> Tensor | None:
        return self._with_verdict("ok")

    @property
    def covered(self) -> Tensor | None:
        sets = self.decisions.label_sets
        return None if sets is None or self.labels is None else sets.gather(1, self.labels[:, None])[:, 0]

    def _with_verdict(self, wanted: str) -> Tensor | None:
        verdicts = self.decisions.verdicts
        return None if verdicts is None else torch.tensor([verdict == wanted for verdict in verdicts])


class Scorer:
    """A checkpoint, loaded once and ready for inference. Several threads may call `score` at once.

    Only `score` and `classes` are public API.

    Args:
        model: The checkpoint. By default it is `$RLLE_MODEL`, else rlle.safetensors.
        **options: The options of `rlle.score`, such as `false_alarm`, `max_error` and `device`, without `shard`.
    """

    def __init__(self, model: PathLike | None = None, **options: Unpack[ScorerOptions]) -> None:
        self._load(ScorerSettings.checked({"model": model, **options}))
        self.warn_of_limits()
        # This builds the network and checks its kernels, before several threads could each do so.
        self.score([np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)])

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Load for a command, which decides what to warn of, and may find all its features in the cache."""
        scorer = cls.__new__(cls)
        scorer._load(ScorerSettings.checked(settings.model_dump(include=set(ScorerSettings.model_fields))))
        return scorer

    def _load(self, settings: ScorerSettings) -> None:
        self.settings = settings
        self.path = model_path(settings.model)
        self.compute = choose_compute(settings, calibrated_in=_calibrated_in(read_metadata(self.path)))
        self.checkpoint = load_model(self.path, settings)
        # The heads stay on the CPU, so that they work on one batch while a GPU runs the next.
        self.extractor = Extractor(self.checkpoint.classifier, self.compute, PatchTap.of(self.checkpoint))

    @property
    def classes(self) -> list[str]:
        return list(self.checkpoint.classifier.classes)

    def score(self, images: Iterable[ImageLike]) -> list[Score]:
        """Return one row for each image, in order.

        An image that can't be read gets a row with an `error`. A TIFF of several pages gets the row of its worst page.

        Args:
            images: Each is a path, the bytes of a file, a PIL image, or a uint8 RGB array [height, width, 3]. Any other
                type raises `InputError`.
        """
        is_one_array = isinstance(images, np.ndarray) and images.dtype.kind not in "OU" and images.ndim != 4
        if is_one_array or isinstance(images, str | bytes | bytearray | memoryview) or not isinstance(images, Iterable):
            raise InputError(f"Scorer.score takes a list of images, not one {type(images).__name__}. Pass [image].")
        files = [pages_of(item_of(image, f"#{position}")) for position, image in enumerate(images)]
        rows = iter([row for batch in self.stream(list(chain(*files))) for row in batch])
        return [min(islice(rows, len(pages)), key=lambda row: _WORST_FIRST.index(row.verdict)) for pages in files]

    def stream(self, items: Iterable[Item], *, live: bool = False) -> Generator[list[Score], None, None]:
        """Yield the rows of each batch as it is done. With `live`, the items arrive over time."""
        batch_size = self.extractor.batch_size
        has_small_heads = batch_size * self.checkpoint.classifier.heads.weight.numel() <= PRODUCTS_FOR_ONE_THREAD
        with closing(self.extractor.stream(items, live=live)) as batches, closing(OneThread()) as one_thread:
            for batch in batches:
                cores_are_busy = not live and len(batch.paths) == batch_size  # With the batches that follow.
                if cores_are_busy and has_small_heads:
                    yield one_thread.call(self._judge, batch)[0]
                else:
                    yield self._judge(batch)[0]

    def explained(
        self, items: Iterable[Item], *, live: bool = False
    ) -> Generator[list[tuple[Score, Explanation | None]], None, None]:
        """Yield the rows of `stream`, each with its explanation, from the same pass. A row with an error has none.

        Args:
            items: The images. Several threads may each pass their own at once.
            live: The items arrive over time.
        """
        with closing(self.extractor.stream(items, live=live)) as batches:
            for batch in batches:
                rows, prediction = self._judge(batch)
                parts = novelty_parts(self.checkpoint, prediction)
                heat = heat_of(self.checkpoint, prediction, batch.encoded.distances, batch.sizes)
                explanations = map(Explanation, parts, heat)
                yield [(row, next(explanations) if row.error is None else None) for row in rows]

    def explain(self, features: Features) -> list[Explanation]:
        """Explain images that have been extracted already. For its heat maps, a `local` model runs them once more.

        Args:
            features: What `Scorer.features` returned, or some of its rows.
        """
        parts = novelty_parts(self.checkpoint, self.predict(features))
        if not self.checkpoint.sees_patches:
            return [Explanation(each) for each in parts]
        again = [explanation for pairs in self.explained(features.items) for _, explanation in pairs]
        return [Explanation(each, fresh.heat if fresh else None) for each, fresh in zip(parts, again, strict=True)]

    def _judge(self, batch: EncodedBatch) -> tuple[list[Score], Prediction]:
        """Return a row for each path of the batch, and the prediction for the readable images."""
        prediction = self.checkpoint.predict(batch.encoded.features, batch.encoded.strangeness)
        outcomes = list(zip(batch.paths, batch.errors, strict=True))
        scored = self._rows([path for path, error in outcomes if error is None], prediction)
        rows = [next(scored) if error is None else Score(path=path, error=error) for path, error in outcomes]
        return rows, prediction

    def features(self, items: Sequence[Item], source: str, title: str | None) -> Features:
        """Return a whole set's features, through the cache. Unreadable images are named, and left out."""
        return self.extractor.extract(items, title).require_any(source)

    def predict(self, features: Features) -> Prediction:
        """Return what the model says of `features` from its own extractor, before calibration."""
        return self.checkpoint.predict(features.values, features.strangeness)

    def rows(self, features: Features) -> list[Score]:
        return list(self._rows([item.path for item in features.items], self.predict(features)))

    def score_set(self, features: Features, source: str, baselines: Mapping[str, OodScore] = {}) -> ScoredImages:
        labels = label_tensor(features.items, self.classes, source)
        own_features = self.checkpoint.classifier.heads.network_features(features.values)
        others = {name: baseline(own_features) for name, baseline in baselines.items()}
        prediction = self.predict(features)
        decisions = self._decide(prediction)
        return ScoredImages(source, features.items, prediction, decisions, labels, others, self.trained_on(features))

    def trained_on(self, images: Images) -> int | None:
        """Count the images that the model trained on, or was given as examples. That takes its table."""
        return None if self._trained_on is None else sum(digest in self._trained_on for digest in images.digests)

    def warn_of_limits(self) -> None:
        warn_of_limits(self.checkpoint, self.settings)
        warn_of_precision(self.checkpoint, self.compute.precision)

    def _rows(self, paths: Sequence[str], prediction: Prediction) -> Iterator[Score]:
        classes = self.checkpoint.classifier.classes
        return scored_rows(paths, prediction, self._decide(prediction), classes, self.settings.top_k)

    def _decide(self, prediction: Prediction) -> Decisions:
        return self._thresholds.decide(prediction) if self._thresholds else Decisions(prediction.log_probs)

    @cached_property
    def _thresholds(self) -> Thresholds | None:
        return thresholds_of(self.checkpoint, self.settings)

    @cached_property
    def _trained_on(self) -> set[bytes] | None:
        return self.checkpoint.table.trained_on if self.checkpoint.table else None


def _calibrated_in(metadata: Metadata) -> str | None:
    """Half precision would change a few labels of a network that keeps its predictions, calibrated or not."""
    if metadata.calibration:
        return metadata.calibration.precision
    return "fp32" if metadata.kind is Kind.KEPT else None


def load_model(path: Path, settings: ModelSettings) -> Checkpoint:
    """Load a checkpoint, with what the settings overrule in it."""
    checkpoint = load_checkpoint(path)
    classifier = checkpoint.classifier
    classifier.preprocessing = classifier.preprocessing.overruled(settings.bit_depth, settings.resolution)
    return checkpoint.with_novelty(settings.novelty) if settings.novelty else checkpoint
