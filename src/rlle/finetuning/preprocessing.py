"""Fit a model's preprocessing to the training images: their bit depth and their shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.core.kinds import Kind
from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import Item
from rlle.data.reading import detect_bit_depth
from rlle.data.survey import Glance, survey, warn_of_shortcuts
from rlle.finetuning.plan import Plan
from rlle.finetuning.task import Task
from rlle.runtime.events import log
from rlle.settings import FinetuneSettings

_LONGEST_TO_CROP = 2.0
_ELONGATION_STEP = 0.25  # So that like data gives like preprocessing, and shares the cache.
_NEARLY_WHOLE = 0.99


@dataclass(frozen=True)
class TypicalPicture:
    size: tuple[int, int]
    """Its width and height."""
    share_seen: float


def adapt_preprocessing(start: Checkpoint, settings: FinetuneSettings, task: Task, plan: Plan) -> TypicalPicture | None:
    """Change the preprocessing of `start` in place. Return None if no training picture can be read."""
    images = task.items.training
    preprocessing = start.classifier.preprocessing
    if task.past and settings.backbone:  # These two describe the images, and not the network.
        earlier = task.past.model.classifier.preprocessing
        preprocessing = preprocessing.overruled(earlier.bit_depth, earlier.resolution)
    depth = settings.bit_depth or preprocessing.bit_depth or _detected_depth(images, plan.compute.workers)
    preprocessing = preprocessing.overruled(depth, settings.resolution)
    glances = survey(images, depth, plan.compute.workers)
    if plan.kind.learns_labels and not preprocessing.resolution:
        warn_of_shortcuts(glances)
    if not (settings.framing or settings.resize or _has_chosen_framing(task.earlier)):
        preprocessing = _framed(preprocessing, glances, settings, start, plan)
    start.classifier.preprocessing = preprocessing
    return _typical(glances, preprocessing) if glances else None


def _framed(
    preprocessing: Preprocessing, glances: Sequence[Glance], settings: FinetuneSettings, start: Checkpoint, plan: Plan
) -> Preprocessing:
    may_reframe = plan.kind is not Kind.KEPT  # Another framing would change its predictions.
    if may_reframe and plan.needs_bank:
        return preprocessing.reframed("pad" if preprocessing.framing == "pad" else "squash")
    if preprocessing.framing != "crop" or not glances:
        return preprocessing
    elongations = [preprocessing.elongation(glance.size) for glance in glances]
    if start.training is None and median(elongations) >= _LONGEST_TO_CROP:
        finding = (
            f"These pictures are so long that a centre crop drops {1 - 1 / median(elongations):.0%} or more of each"
        )
        if may_reframe and settings.backbone and not settings.weights:
            log.info("%s. Using --framing squash; the other choices are pad and crop.", finding)
            return preprocessing.reframed("squash")
        log.warning("%s. Unless the network was trained so, load it with --framing squash or pad.", finding)
    if not (may_reframe and plan.guards_data):
        return preprocessing
    longest = _ELONGATION_STEP * math.ceil(max(elongations) / _ELONGATION_STEP)
    return preprocessing.model_copy(update={"longest": max(longest, preprocessing.longest or 1)})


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


def _typical(glances: Sequence[Glance], preprocessing: Preprocessing) -> TypicalPicture:
    """Also say what a crop drops of it, since a defect that lies there is never seen."""
    ranked = sorted(glances, key=lambda glance: (math.prod(preprocessing.shares_kept(glance.size)), glance.pixels))
    size = ranked[len(ranked) // 2].size
    height, width = preprocessing.shares_kept(size)
    if height * width < _NEARLY_WHOLE:
        log.info(
            "The model sees the middle %.0f%% of a typical picture: %.0f%% of its width and %.0f%% of its height. If "
            "the edges matter, start a model with --framing squash or pad.",
            100 * height * width,
            100 * width,
            100 * height,
        )
    return TypicalPicture(size, float(height * width))
