"""The images that a reader should look at."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from rlle.data.images.preprocessing import Preprocessing
from rlle.errors import UnreadableImageError
from rlle.inference.scorer import ScoredImages
from rlle.reports.page.rendering import thumbnail
from rlle.reports.reading import ClassResult

_SHOWN = 8
_SIDE = 192
# These keep the page to a few megabytes. Every class still shows at least one mistake.
_MOST_MISTAKES = 480
_MOST_MISTAKES_OF_A_CLASS = 96


@dataclass(frozen=True)
class Thumbnail:
    jpeg: bytes
    path: str
    name: str
    """The path without the folders that its whole set shares."""
    verdict: str | None
    guesses: list[tuple[str, float]]
    """The best labels with their probabilities. A model of one class has none."""
    truth: str | None


@dataclass(frozen=True)
class Gallery:
    title: str
    explanation: str
    thumbnails: list[Thumbnail]


@dataclass(frozen=True)
class ClassMistakes:
    result: ClassResult
    ok: int | None
    """How many of the mistakes pass as `ok`."""
    thumbnails: list[Thumbnail]


@dataclass(frozen=True)
class Galleries:
    classes: Sequence[str]
    preprocessing: Preprocessing

    def extremes(self, known: ScoredImages, ood: Mapping[str, ScoredImages]) -> list[Gallery]:
        """Return the few images at each extreme.

        Args:
            known: The test images.
            ood: Each OOD set by its name.
        """
        shown = [
            Gallery(
                f"The hardest images of {name}",
                "They should be unknown, and look the most familiar of their set. Those that are ok come first.",
                self._thumbnails(images, _ok_first(_highest(-images.prediction.novelty), images.ok)[:_SHOWN]),
            )
            for name, images in ood.items()
        ]
        shown.append(
            Gallery(
                "The most unknown test images",
                "They should be familiar, yet look least like the training images.",
                self._thumbnails(known, _highest(known.prediction.novelty)[:_SHOWN]),
            )
        )
        if known.prediction.tells_classes_apart:
            # An image that is unknown is unsure of everything, and would crowd out those between two classes.
            familiar = None if known.unknown is None else ~known.unknown
            rows = _highest(known.prediction.uncertainty.aleatoric, familiar)[:_SHOWN]
            thumbnails = self._thumbnails(known, rows, guesses=2)
            shown.append(
                Gallery("The most ambiguous test images", "Familiar, but they fit several classes.", thumbnails)
            )
        if known.correct is not None:
            shown.append(
                Gallery(
                    "The most confident mistakes",
                    "The model is sure, and your label says otherwise. Check the labels too.",
                    self._thumbnails(known, _highest(known.confidence, ~known.correct)[:_SHOWN]),
                )
            )
        return [each for each in shown if each.thumbnails]

    def mistakes(self, known: ScoredImages, results: Sequence[ClassResult]) -> list[ClassMistakes]:
        """Return the mistakes of each class that has any: those that pass as `ok` first, then the most confident.

        Args:
            known: The test images.
            results: The classes, in the order wanted.
        """
        if known.labels is None or known.correct is None:
            return []
        ok = known.ok
        wrong = _ok_first(_highest(known.confidence, ~known.correct), ok)
        limit = _mistakes_per_class([result.mistakes for result in results])
        shared = _shared_folders(known)
        found = []
        for result in results:
            rows = wrong[known.labels[wrong] == self.classes.index(result.name)]
            if len(rows):
                passing = None if ok is None else int(ok[rows].sum())
                found.append(ClassMistakes(result, passing, self._thumbnails(known, rows[:limit], shared=shared)))
        return found

    def _thumbnails(
        self, images: ScoredImages, rows: Tensor, *, guesses: int = 1, shared: str | None = None
    ) -> list[Thumbnail]:
        shared = _shared_folders(images) if shared is None else shared
        verdicts = images.decisions.verdicts
        found = []
        for row in rows.tolist():
            item = images.items[row]
            try:
                picture = Image.fromarray(self.preprocessing.crop(item.open(self.preprocessing.decoding())))
            except UnreadableImageError:  # It has gone since it was scored.
                continue
            log_probs, best = images.decisions.log_probs[row].topk(
                guesses if images.prediction.tells_classes_apart else 0
            )
            names = [self.classes[index] for index in best.tolist()]
            found.append(
                Thumbnail(
                    jpeg=thumbnail(picture, _SIDE),
                    path=item.path,
                    name=item.path.removeprefix(shared),
                    verdict=None if verdicts is None else verdicts[row],
                    guesses=list(zip(names, log_probs.exp().tolist(), strict=True)),
                    truth=None if images.labels is None else self.classes[int(images.labels[row])],
                )
            )
        return found


def _mistakes_per_class(mistakes: Sequence[int]) -> int:
    """Return the most that each class may show."""
    limit = _MOST_MISTAKES_OF_A_CLASS
    while limit > 1 and sum(min(count, limit) for count in mistakes) > _MOST_MISTAKES:
        limit -= 1
    return limit


def _shared_folders(images: ScoredImages) -> str:
    # By characters, since a path may be a member of an archive. The cut below keeps names whole.
    start = os.path.commonprefix([item.path for item in images.items])  # noqa: RUF071
    return start[: max(start.rfind("/"), start.rfind(os.sep)) + 1]


def _highest(values: Tensor, among: Tensor | None = None) -> Tensor:
    ranking = values.argsort(descending=True, stable=True)
    return ranking if among is None else ranking[among[ranking]]


def _ok_first(rows: Tensor, ok: Tensor | None) -> Tensor:
    return rows if ok is None else torch.cat([rows[ok[rows]], rows[~ok[rows]]])
