"""When a source without classes is taken for the images of one class, as a folder of good parts is."""

from dataclasses import replace

from rlle.checkpoints.metadata import read_metadata
from rlle.core.kinds import Kind
from rlle.data.labels import class_counts, class_name_of, seem_to_have_classes, with_label
from rlle.finetuning.sources import Listed
from rlle.runtime.events import log
from rlle.settings import FinetuneSettings, model_path


def with_one_class(items: Listed, settings: FinetuneSettings, source: str) -> Listed:
    """Give the images their one class where they have none, unless a classifier's own classes are to be kept.

    Args:
        items: The training and calibration images, as listed.
        settings: What the user asked for.
        source: The name of the training images' source.
    """
    if not class_counts(items.training) and _is_one_class(items, settings):
        name = class_name_of(source)
        log.info("%s has no classes, so its images are all taken for %s. For several, use subfolders.", source, name)
        items = replace(items, training=with_label(items.training, name))
    classes = list(class_counts(items.training))
    if len(classes) == 1 and not class_counts(items.calibration):
        items = replace(items, calibration=with_label(items.calibration, classes[0]))
    return items


def _is_one_class(items: Listed, settings: FinetuneSettings) -> bool:
    if settings.unlabelled:
        return False
    if settings.weights:  # Without labels, the user's own classifier keeps its classes.
        return settings.novelty == "local" and not settings.classes
    if seem_to_have_classes(items.training, settings.groups) and settings.novelty != "local":
        return False
    if settings.backbone:
        return True
    earlier = read_metadata(model_path(settings.model))
    can_label_them = earlier.kind is Kind.KEPT or earlier.members[0].heads == 1
    return earlier.kind is Kind.ONE_CLASS or not (settings.model or can_label_them)
