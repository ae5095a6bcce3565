"""`rlle attach`."""

from typing import Unpack

import torch

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.storage import save_checkpoint
from rlle.core.heads import heads_around
from rlle.data.items import Item, sample_rows
from rlle.data.labels import class_counts, labelled_only
from rlle.data.opening import open_sources
from rlle.data.outputs import check_checkpoint_output
from rlle.errors import InputError
from rlle.finetuning.own_network import OwnHead, show_accuracy, warn_of_numbered_outputs
from rlle.finetuning.replacing import check_replacement
from rlle.inference.extractor import Extractor
from rlle.models.building import linear_layer, load_headless
from rlle.reports.documents import describe_model
from rlle.reports.schema import ModelInfo
from rlle.runtime.device import choose_compute
from rlle.runtime.locks import sole_writer
from rlle.settings import AttachSettings, RuntimeSettings, model_path
from rlle.settings.keywords import AttachOptions

_CHECKED_IMAGES = 500


def attach(backbone: str, **options: Unpack[AttachOptions]) -> ModelInfo:
    """Put heads on a classifier without changing its predictions, save it, and return its description.

    Args:
        backbone: The classifier's architecture, such as `resnet18` or `hf:microsoft/resnet-50`.
        options: The flags of `rlle attach`, with underscores for hyphens. The usual ones are `weights`, your own
            state dict; `classes`, the names of its outputs; and `output`, where to save the model.
    """
    settings = AttachSettings.checked({"backbone": backbone, **options})
    output = model_path(settings.output)
    inputs = [settings.weights, settings.classes, settings.backbone, *settings.data]
    check_checkpoint_output(output, model=None, inputs=inputs)
    check_replacement(output, is_named=bool(settings.output))
    images = _labelled_sample(settings.data) if settings.data else []
    headless, layer = load_headless(settings).up_to_last_layer()
    warn_of_numbered_outputs(headless)
    heads = heads_around(*layer, settings.heads, torch.Generator().manual_seed(settings.seed))
    classifier = headless.with_heads(heads, headless.classes)
    if images:
        features = Extractor(classifier, choose_compute(RuntimeSettings()).in_float32()).extract(
            images, "Labelled images"
        )
        show_accuracy(OwnHead(linear_layer(*layer), headless.classes), features.require_any("--data"), strict=True)
    checkpoint = Checkpoint.uncalibrated(classifier, keeps_layer=True)
    with sole_writer(output):
        save_checkpoint(checkpoint, output)
    return describe_model(checkpoint.metadata, output)


def _labelled_sample(sources: tuple[str, ...]) -> list[Item]:
    source = open_sources(sources, "test")
    if not class_counts(images := labelled_only(list(source), source.name)):
        raise InputError(f"{source.name} has no labels to check the classifier with. Put each class in a subfolder.")
    return [images[row] for row in sample_rows(len(images), _CHECKED_IMAGES)]
