"""From a source's images to a model's verdicts on them, for the commands that look at whole sets."""

from collections.abc import Mapping, Sequence

import torch

from rlle.config import ScoreSettings
from rlle.core.baselines.reference import Scorer
from rlle.core.calibration import decide
from rlle.data.corruptions import SEVERITIES
from rlle.data.corruptions.sets import CorruptedSets
from rlle.data.items import Item
from rlle.data.labels import class_indices
from rlle.models.checkpoint import Checkpoint
from rlle.models.features import Extractor, Features
from rlle.reports.documents import Document
from rlle.reports.evaluation import Judged, corruptions_section, shift_cell
from rlle.runtime.device import Compute
from rlle.runtime.events import progress
from rlle.workflows.checks import require_images


class Judge:
    def __init__(self, checkpoint: Checkpoint, settings: ScoreSettings, compute: Compute) -> None:
        self.extractor = Extractor(checkpoint.classifier, compute)
        self._checkpoint, self._settings = checkpoint, settings

    def features(self, items: Sequence[Item], source: str, title: str | None) -> Features:
        return require_images(self.extractor.extract(items, title), source)

    def judge(self, features: Features, source: str, baselines: Mapping[str, Scorer] = {}) -> Judged:
        checkpoint, settings = self._checkpoint, self._settings
        prediction = checkpoint.predict(features.values)
        labels = class_indices(features.items, checkpoint.classifier.classes, source)
        return Judged(
            source,
            features.items,
            prediction,
            decide(prediction, checkpoint.calibration, false_alarm=settings.false_alarm, coverage=settings.coverage),
            torch.tensor(labels) if labels else None,
            {name: scorer(features.values) for name, scorer in baselines.items()},
        )

    def measure_shift(self, sets: CorruptedSets) -> Document:
        """Return the report's section on corruptions. Only one cell's features are in memory at a time."""

        def measure(items: Sequence[Item]) -> Document:
            return shift_cell(self.judge(self.features(items, sets.source, None), sets.source))

        cells: dict[str, dict[str, Document]] = {name: {} for name in sets.corruptions}
        count = len(sets.items(sets.corruptions[0], SEVERITIES[0]))
        with progress("Corrupted images", len(cells) * len(SEVERITIES) * count) as advance:
            for name, row in cells.items():
                for severity in SEVERITIES:
                    row[str(severity)] = measure(sets.items(name, severity))
                    advance(count)
        return corruptions_section(sets.source, count, measure(sets.clean), cells)
