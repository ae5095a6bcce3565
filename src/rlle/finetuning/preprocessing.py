"""Fit a model's preprocessing to the training images: their bit depth and their shape."""

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.core.kinds import Kind
from rlle.data.framing import note_cropping
from rlle.data.items import Item
from rlle.data.reading import detect_bit_depth
from rlle.finetuning.own_network import share_in_crop
from rlle.finetuning.plan import Plan
from rlle.finetuning.task import Task
from rlle.models.ensemble import Classifier
from rlle.runtime.events import log
from rlle.settings import FinetuneSettings

_LEAST_SHARE_IN_CROP = 0.5


def adapt_preprocessing(start: Checkpoint, settings: FinetuneSettings, task: Task, plan: Plan) -> float | None:
    """Change the preprocessing of `start` in place, and return the share of a typical picture that it then sees."""
    classifier = start.classifier
    images = task.items.training
    depth = settings.bit_depth or classifier.preprocessing.bit_depth or _detected_depth(images, plan.compute.workers)
    classifier.preprocessing = classifier.preprocessing.overruled(depth, settings.resolution)
    is_free = not settings.framing and not settings.resize
    may_reframe = plan.kind is not Kind.KEPT  # Another framing would change its predictions.
    if is_free and may_reframe and plan.needs_bank and not _has_chosen_framing(task.earlier):
        framing = classifier.preprocessing.framing
        classifier.preprocessing = classifier.preprocessing.reframed("pad" if framing == "pad" else "squash")
    elif is_free and start.training is None:
        is_published = bool(settings.backbone) and not settings.weights
        _keep_long_pictures_whole(classifier, images, may_change=is_published and may_reframe)
    return note_cropping(images, classifier.preprocessing)


def _has_chosen_framing(earlier: Checkpoint) -> bool:
    """The user chose it, or a bank's patches depend on it."""
    settings = earlier.training.settings if earlier.training else {}
    return earlier.sees_patches or bool(settings.get("framing") or settings.get("resize"))


def _detected_depth(images: list[Item], workers: int) -> int | None:
    depth = detect_bit_depth(images, workers)
    if depth:
        white = 2**depth - 1
        log.info("The deep images hold %d-bit data, so %d is white. To overrule that, use --bit-depth.", depth, white)
    return depth


def _keep_long_pictures_whole(classifier: Classifier, images: list[Item], *, may_change: bool) -> None:
    """Squash pictures that a crop would lose half of. A network that must keep its framing only gets a warning."""
    preprocessing = classifier.preprocessing
    if preprocessing.framing != "crop":
        return
    share = share_in_crop(images, preprocessing.size)
    if share > _LEAST_SHARE_IN_CROP:
        return
    finding = f"These pictures are so long that a centre crop drops {1 - share:.0%} or more of each"
    if may_change:
        classifier.preprocessing = preprocessing.reframed("squash")
        log.info("%s. Using --framing squash; the other choices are pad and crop.", finding)
    else:
        log.warning("%s. Unless the network was trained so, load it with --framing squash or pad.", finding)
