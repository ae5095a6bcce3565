"""Checks and warnings that several workflows share."""

from pathlib import Path

from rlle.config import ScoreSettings
from rlle.core.calibration import images_for_coverage, images_for_false_alarm
from rlle.errors import InputError
from rlle.models.checkpoint import Checkpoint, load_checkpoint
from rlle.models.features import Features
from rlle.runtime.device import Compute
from rlle.runtime.events import log


def load_for_scoring(path: Path, settings: ScoreSettings, compute: Compute, *, gated: bool = False) -> Checkpoint:
    """With `gated`, a model that could never say "unknown" is refused, since it would pass in silence."""
    checkpoint = load_checkpoint(path)
    if gated:
        require_verdicts(len(checkpoint.calibration or ()), settings.false_alarm)
    if settings.novelty:
        checkpoint = checkpoint.with_novelty(settings.novelty)
    classifier = checkpoint.classifier
    classifier.preprocessing = classifier.preprocessing.reading(settings.bit_depth, settings.resolution)
    classifier.heads.to(compute.device)
    warn_of_limits(checkpoint, settings)
    return checkpoint


def short_of_false_alarm(images: int, false_alarm: float, holder: str = "the model") -> str | None:
    """Say so if there are too few calibration images for any to be unknown."""
    needed = images_for_false_alarm(false_alarm)
    lack = f"a false-alarm rate of {false_alarm:g} takes {needed} calibration images, and {holder} has {images}."
    return f"{lack} Run `rlle calibrate` with more, or raise --false-alarm." if images < needed else None


def _short_of_coverage(images: int, coverage: float) -> str | None:
    needed = images_for_coverage(coverage)
    lack = f"a coverage of {coverage:g} takes {needed} calibration images, and the model has {images}."
    return f"{lack} Run `rlle calibrate` with more, or lower --coverage." if images < needed else None


def require_verdicts(calibration_images: int | None, false_alarm: float) -> None:
    if not calibration_images:
        raise InputError("This check needs a calibrated model. Run `rlle finetune` or `rlle calibrate` on it first.")
    if lack := short_of_false_alarm(calibration_images, false_alarm):
        raise InputError(f"This check can't be made: {lack}")


def require_label_sets(checkpoint: Checkpoint, coverage: float) -> None:
    """Refuse a gate on label sets that would hold every class, whatever the image."""
    if lack := _short_of_coverage(len(checkpoint.calibration or ()), coverage):
        raise InputError(f"This check can't be made: {lack}")


def require_images(features: Features, source: str) -> Features:
    if not len(features):
        raise InputError(f"No readable images in {source}. Name a source that holds JPEG, PNG or other images.")
    return features


def warn_of_limits(checkpoint: Checkpoint, settings: ScoreSettings) -> None:
    """Say which of the promised fields this model can't deliver."""
    calibration = checkpoint.calibration
    if calibration is None:
        state = "heads are not trained" if checkpoint.keeps_layer else "verdicts are not calibrated"
        log.warning(
            "This model's %s, so p_value, label_set and verdict are null. "
            "Run `rlle %s --model FILE --data FOLDER` to mend that.",
            *(state, "finetune" if checkpoint.keeps_layer else "calibrate"),
        )
        return
    if lack := short_of_false_alarm(len(calibration), settings.false_alarm):
        log.warning("No image can be unknown: %s", lack)
    if calibration.nonconformity is not None and (lack := _short_of_coverage(len(calibration), settings.coverage)):
        log.warning("Every label set holds every class: %s", lack)
