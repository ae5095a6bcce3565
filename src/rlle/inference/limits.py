"""What a model can't promise because it has too few calibration images, or none."""

import math
import os

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.table import CALIBRATES
from rlle.core.calibration import images_for_coverage, images_for_false_alarm, least_false_alarm
from rlle.core.verdicts import Thresholds, find_thresholds
from rlle.errors import InputError, listing
from rlle.runtime.events import log
from rlle.settings import Targets

_MOST_IMAGES_PER_GROUP = 2


def short_of_false_alarm(images: int, false_alarm: float, holder: str = "the model") -> str | None:
    """Return the explanation if there are too few calibration images for any image to be unknown."""
    needed = images_for_false_alarm(false_alarm)
    if images >= needed:
        return None
    return (
        f"a false-alarm rate of {false_alarm:g} takes {needed} calibration images, and {holder} has {images}. Add "
        f"images, or use --false-alarm {least_false_alarm(images):g} or more."
    )


def _short_of_coverage(images: int, coverage: float) -> str | None:
    needed = images_for_coverage(coverage)
    lack = f"a coverage of {coverage:g} takes {needed} calibration images, and the model has {images}."
    return f"{lack} Run `rlle calibrate` with more, or lower --coverage." if images < needed else None


def require_verdicts(images: int, false_alarm: float, coverage: float | None = None) -> None:
    """Refuse a gate that could never fail with so few calibration `images`. With `coverage`, check label sets too."""
    if not images:
        raise InputError("This check needs a calibrated model. Run `rlle finetune` or `rlle calibrate` on it first.")
    if lack := short_of_false_alarm(images, false_alarm) or (coverage and _short_of_coverage(images, coverage)):
        raise InputError(f"This check can't be made: {lack}")


def is_training_source(checkpoint: Checkpoint, source: str) -> bool:
    """For formats 1 and 2, which don't list their images, the name is all there is to go by."""
    training = checkpoint.training
    if training is None or checkpoint.stored_table:
        return False
    return os.path.realpath(training.data) == os.path.realpath(source)


def thresholds_of(checkpoint: Checkpoint, targets: Targets) -> Thresholds | None:
    """Return None for a model without a calibration. A target that can't be met at all is an error."""
    calibration = checkpoint.calibration
    if calibration is not None:
        lack = short_of_false_alarm(len(calibration), targets.false_alarm)
        if lack:  # Else every image would pass.
            raise InputError(f"This model can't give verdicts: {lack}")
        return find_thresholds(calibration, len(checkpoint.classifier.classes), targets)
    if targets.max_error or targets.per_class:
        raise InputError("--max-error and --per-class need a calibrated model. Run `rlle calibrate` on it first.")
    return None


def warn_of_precision(checkpoint: Checkpoint, precision: str) -> None:
    """`auto` follows the calibration, so this is for a precision that the user named. int8 needs its own."""
    calibrated_in = checkpoint.calibration_precision
    if checkpoint.calibration is None or (calibrated_in == "int8") == (precision == "int8"):
        return
    remedy = "Run `rlle calibrate --precision int8` first" if precision == "int8" else "Add --precision int8"
    log.warning(
        "This model was calibrated in %s and now runs in %s, so its stated rates may not hold. %s.",
        calibrated_in,
        precision,
        remedy,
    )


def warn_of_new_model(checkpoint: Checkpoint, targets: Targets) -> None:
    """Like `warn_of_limits`, for a model that was just saved. One with too few images may still be taught more."""
    lack = short_of_false_alarm(len(checkpoint.calibration or ()), targets.false_alarm)
    if lack:
        log.warning("`rlle score` will refuse this model as it is: %s", lack)
    else:
        warn_of_limits(checkpoint, targets)


def warn_of_limits(checkpoint: Checkpoint, targets: Targets) -> None:
    """Say which of the promised fields this model can't deliver."""
    if (thresholds := thresholds_of(checkpoint, targets)) is None:
        is_attached = checkpoint.is_only_attached
        state = "heads are not trained" if is_attached else "verdicts are not calibrated"
        command = "finetune" if is_attached else "calibrate"
        log.warning(
            "This model's %s, so p_value, label_set and verdict are null. "
            "Run `rlle %s --model FILE --data FOLDER` to mend that.",
            state,
            command,
        )
        return
    calibration, limits = thresholds.calibration, thresholds.nonconformity
    labelled = len(calibration.labelled.nonconformity) if calibration.labelled else 0
    if not checkpoint.kind.tells_classes_apart:
        return
    if limits is not None and (lack := _short_of_coverage(labelled, targets.coverage)):
        log.warning("Every label set holds every class: %s", lack)
    elif limits is not None and limits.isinf().any():
        log.warning(
            "Every label set holds %s, so few images can be ok: --per-class takes %d calibration images of each class "
            "at a coverage of %g. Add more, or lower --coverage.",
            listing(name for name, limit in zip(checkpoint.classifier.classes, limits, strict=True) if limit.isinf()),
            images_for_coverage(targets.coverage),
            targets.coverage,
        )
    if thresholds.log_confidence == math.inf:
        log.warning(
            "No image can be ok: even the most confident calibration images hold too many errors to show that "
            "--max-error %g is met. Raise it, calibrate on more images, or check their labels with "
            "`rlle review --labels`.",
            targets.max_error,
        )
    elif targets.max_error and checkpoint.table:
        groups = len(checkpoint.table.groups_of(*CALIBRATES))
        if labelled > _MOST_IMAGES_PER_GROUP * groups:
            log.warning(
                "--max-error is less certain than stated: the %d calibration images come in only %d groups.",
                labelled,
                groups,
            )
