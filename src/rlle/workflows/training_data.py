"""From sources to the three sets that `finetune` works with: training, calibration and repulsion."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlle.config import DEFAULT_FALSE_ALARM, FinetuneSettings
from rlle.core.calibration import images_for_false_alarm
from rlle.core.copies import copy_groups
from rlle.core.heads import Heads
from rlle.data.items import Item, Unreadable, digest_of
from rlle.data.labels import (
    canonical,
    class_counts,
    class_indices,
    labelled_only,
    training_classes,
    warn_of_thin_classes,
    without_labels,
)
from rlle.data.opening import open_source
from rlle.data.repulsion import Request, Sampler
from rlle.data.sources.base import Source
from rlle.data.split import hold_out
from rlle.errors import InputError, listing
from rlle.models.ensemble import Classifier
from rlle.models.features import Extractor, Features
from rlle.runtime.device import Compute
from rlle.runtime.events import log
from rlle.workflows.checks import require_images
from rlle.workflows.starting import keep_classes

_LARGEST_RAISED_HOLDOUT = 1 / 3
# For a frozen backbone, whose one pass over the images is most of the run.
_IMAGES_PER_MADE = 8


@dataclass(frozen=True)
class TrainingData:
    training: Features
    held_out: Features
    repulsion: dict[str, Features]
    unreadable: list[Unreadable]

    @property
    def fingerprint(self) -> str:
        return digest_of(*sorted(self.training.digests)).hex()


def list_images(source: Source, settings: FinetuneSettings) -> tuple[list[Item], list[Item] | None]:
    """List the training images, and the calibration images if the user has named some."""
    val = open_source(settings.val, "val") if settings.val else None
    images = without_labels(source) if settings.unlabelled else labelled_only(list(source), source.name)
    if not images:
        raise InputError(f"No images in {source.name}.")
    return images, labelled_only(list(val), val.name) if val else None


def labels_of(features: Features, classifier: Classifier) -> Tensor | None:
    indices = class_indices(features.items, classifier.classes, "The data")
    return None if indices is None else torch.tensor(indices)


def gather(
    images: list[Item],
    val_images: list[Item] | None,
    samplers: Sequence[Sampler],
    classifier: Classifier,
    settings: FinetuneSettings,
    compute: Compute,
) -> TrainingData:
    """Compute every set's features. No image is in the calibration set and in another."""
    if val_images is not None:
        class_indices(val_images, classifier.classes, str(settings.val))
    extractor = _surveyor(classifier, compute) if settings.mode == "scratch" else Extractor(classifier, compute)
    everything = require_images(extractor.extract(images, "Training images"), str(settings.data))
    if lost := sorted(class_counts(images).keys() - class_counts(everything.items).keys()):
        keep_classes(classifier, training_classes(everything.items, f"Of what can be read, {settings.data}"))
        log.warning("Leaving out the classes that have no readable image: %s.", listing(lost))
        val_images = val_images and [item for item in val_images if canonical(item.label or "") not in lost]
    warn_of_thin_classes(everything.items)
    if val_images is None:
        training, held_out = _split(everything, classifier, settings)
    else:
        given = require_images(extractor.extract(val_images, "Calibration images"), str(settings.val))
        training, held_out = everything, _without_copies(given, everything, str(settings.val), "training")

    assert settings.repulsion_images
    side, images_per_made = max(classifier.preprocessing.size), 2 if settings.mode == "joint" else _IMAGES_PER_MADE
    request = Request(training.items, side, settings.repulsion_images, settings.seed, images_per_made)
    repulsion = {}
    for sampler in samplers:
        made = sampler(request)
        features = require_images(extractor.extract(made.items, f"Repulsion: {made.name}"), made.name)
        repulsion[made.name] = _without_copies(features, held_out, made.name, "calibration")
    return TrainingData(training, held_out, repulsion, list(extractor.unreadable))


def _surveyor(classifier: Classifier, compute: Compute) -> Extractor:
    """Find what is readable, at no cost: random weights have no features worth computing."""
    heads, preprocessing = Heads(3, 1, 1, generator=torch.Generator()), classifier.preprocessing
    mean_colour = Classifier(
        nn.AdaptiveAvgPool2d(1), heads, classes=[], preprocessing=preprocessing, origin=classifier.origin
    )
    return Extractor(mean_colour, compute, cached=False)


def _split(everything: Features, classifier: Classifier, settings: FinetuneSettings) -> tuple[Features, Features]:
    share = settings.holdout
    if "holdout" not in settings.model_fields_set:
        # With little data, hold out more, so that the default false-alarm rate can be reached.
        enough = (images_for_false_alarm(DEFAULT_FALSE_ALARM) + 1) / len(everything)
        share = max(share, min(enough, _LARGEST_RAISED_HOLDOUT))
    labels = class_indices(everything.items, classifier.classes, str(settings.data)) or [0] * len(everything)
    held = by_file = hold_out(everything.digests, labels, share, settings.seed)
    if classifier.origin.architecture.library != "scratch":  # That was split before it had features, and stays so.
        held = hold_out(_copies(everything, labels), labels, share, settings.seed)
    if held.sum() < by_file.sum() / 2:
        held = by_file
        log.warning(
            "The images are so alike that near-copies of the calibration images stay in training. "
            "Expect more false alarms than stated, or give other images with --val."
        )
    if not held.any():
        raise InputError(
            f"{settings.data} has too few different images to hold any out for calibration. Add some, or use --val."
        )
    return everything.where(~held), everything.where(held)


def _copies(everything: Features, labels: list[int]) -> list[bytes]:
    """Give one name to images that are the same file or, within a class, the same picture saved again."""
    first_row = everything.first_rows()
    by_class = defaultdict(list)
    for digest, row in sorted(first_row.items()):
        by_class[labels[row]].append(digest)
    group_of: dict[bytes, bytes] = {}
    for digests in by_class.values():
        names: dict[int, bytes] = {}
        groups = copy_groups(everything.values[[first_row[digest] for digest in digests]])
        group_of |= {digest: names.setdefault(group, digest) for digest, group in zip(digests, groups, strict=True)}
    return [group_of[digest] for digest in everything.digests]


def _without_copies(features: Features, others: Features, name: str, role: str) -> Features:
    taken = set(others.digests)
    kept = features.where([digest not in taken for digest in features.digests])
    if not len(kept):
        raise InputError(f"Every image of {name} is also a {role} image. Name other images.")
    if len(kept) < len(features):
        log.warning("Leaving out %d images of %s that are also %s images.", len(features) - len(kept), name, role)
    return kept
