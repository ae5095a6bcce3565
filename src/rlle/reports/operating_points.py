"""What other values of `--false-alarm` and `--max-error` would give.

Each value goes through the code that the flag itself does, so nothing is read off a curve with hindsight.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.core.calibration import images_for_false_alarm
from rlle.core.intervals import Share
from rlle.core.verdicts import Thresholds, find_thresholds
from rlle.errors import InputError
from rlle.inference.scorer import ScoredImages
from rlle.reports import schema
from rlle.settings import Targets

FALSE_ALARMS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
MAX_ERRORS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1)


@dataclass(frozen=True)
class Choices:
    """The thresholds for each value of the two flags. A flag that the model can't take at all has None."""

    false_alarm: dict[float, Thresholds] | None
    max_error: dict[float, Thresholds] | None

    @classmethod
    def of(cls, checkpoint: Checkpoint, targets: Targets) -> Self:
        """Try the usual values, and those in use. Leave out any that the calibration images are too few for.

        Args:
            checkpoint: The model.
            targets: The flags in use. Only one is changed at a time.
        """
        calibration = checkpoint.calibration
        if calibration is None:
            return cls(None, None)
        classes = len(checkpoint.classifier.classes)

        def thresholds(flag: str, values: set[float]) -> dict[float, Thresholds]:
            found = {}
            for value in sorted(values):
                try:
                    found[value] = find_thresholds(calibration, classes, targets.model_copy(update={flag: value}))
                except InputError:  # The flag would be refused.
                    continue
            return found

        reachable = {rate for rate in FALSE_ALARMS if images_for_false_alarm(rate) <= len(calibration)}
        false_alarm = thresholds("false_alarm", reachable | {targets.false_alarm})
        if not checkpoint.kind.tells_classes_apart or calibration.outcomes is None:
            return cls(false_alarm, None)
        in_use = {targets.max_error} if targets.max_error else set()
        return cls(false_alarm, thresholds("max_error", {*MAX_ERRORS, *in_use}))

    def outline(self, ood: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
        """Return the keys that the section will have, so that gates can be checked before any work.

        Args:
            ood: The names of the OOD sets.
        """
        point = schema.outline(schema.OperatingPoint, {schema.OodName: ood})
        return {
            "false_alarm": [point | {"target": target} for target in self.false_alarm or ()],
            "max_error": [point | {"target": target} for target in self.max_error or ()],
        }

    def measure(self, known: ScoredImages, ood: Mapping[str, ScoredImages]) -> schema.OperatingPoints:
        """Return the report's section.

        Args:
            known: The test images.
            ood: Each OOD set by its name.
        """

        def points(choices: dict[float, Thresholds] | None) -> list[schema.OperatingPoint] | None:
            if choices is None:
                return None
            return [_point(target, thresholds, known, ood) for target, thresholds in choices.items()]

        return {"false_alarm": points(self.false_alarm), "max_error": points(self.max_error)}


def _point(
    target: float, thresholds: Thresholds, known: ScoredImages, ood: Mapping[str, ScoredImages]
) -> schema.OperatingPoint:
    # Neither flag changes a probability, a p-value or a label set, so those of the run are judged again.
    ok = thresholds.are_ok(known.decisions)
    errors = None if known.correct is None else Share.of(~known.correct, among=ok)
    return {
        "target": target,
        "ok_share": _mean(ok),
        "ok_error": None if errors is None else errors.value,
        "false_alarm_rate": _mean(thresholds.are_unknown(known.decisions)),
        "caught": {name: _mean(thresholds.are_unknown(images.decisions)) for name, images in ood.items()},
        "unknowns_ok": {name: _mean(thresholds.are_ok(images.decisions)) for name, images in ood.items()},
    }


def _mean(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits)
