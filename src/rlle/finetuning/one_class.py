"""When a source without classes is taken for the images of one class, as a folder of good parts is."""

from dataclasses import replace

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.core.kinds import Kind
from rlle.data.labels import class_counts, class_name_of, seem_to_have_classes, with_label
from rlle.finetuning.sources import Listed
from rlle.runtime.events import log
from rlle.settings import FinetuneSettings


def with_one_class(items: Listed, settings: FinetuneSettings, model: Checkpoint | None) -> Listed:
    """Give the images their one class where they have none, unless a classifier's own classes are to be kept.

    Args:
        items: The training and calibration images, as listed.
        settings: What the user asked for.
        model: The one that the run starts from.
    """
    if not class_counts(items.training) and _is_one_class(items, settings, model):
        name = _class_name(items.name, model)
        log.info(
            "%s has no classes, so its images are all taken for %s. For several, use subfolders.", items.name, name
        )
        items = replace(items, training=with_label(items.training, name))
    classes = list(class_counts(items.training))
    if len(classes) == 1 and not class_counts(items.calibration):
        items = replace(items, calibration=with_label(items.calibration, classes[0]))
    return items


def _class_name(source: str, model: Checkpoint | None) -> str:
    """Lessons carry over under their labels, so another name for the good parts would make them two classes."""
    name = class_name_of(source)
    if model is None or model.training is None or name in model.classifier.classes:
        return name
    lessons = [step for step in model.history if step.command == "teach"]
    added = {each for step in lessons for each in step.new_classes}
    own = [each for each in model.classifier.classes if each not in added] or model.classifier.classes
    return own[0] if len(own) == 1 and (lessons or model.training.taught) else name


def _is_one_class(items: Listed, settings: FinetuneSettings, model: Checkpoint | None) -> bool:
    if settings.unlabelled:
        return False
    if settings.weights:  # Without labels, the user's own classifier keeps its classes.
        return settings.novelty == "local" and not settings.classes
    if seem_to_have_classes(items.training, settings.groups) and settings.novelty != "local":
        return False
    if settings.backbone or model is None or model.kind is Kind.ONE_CLASS:
        return True
    if model.sees_patches and class_name_of(items.name) in model.classifier.classes:  # It was taught further classes.
        return True
    can_label_them = model.kind is Kind.KEPT or model.classifier.heads.count == 1
    return not (settings.model or can_label_them)
