"""`rlle attach`."""

from typing import Unpack

import torch

from rlle.config import AttachOptions, AttachSettings, model_path
from rlle.core.heads import heads_around
from rlle.models.building import prepare_stock
from rlle.models.checkpoint import Checkpoint, save_checkpoint
from rlle.reports.documents import Document, describe_model
from rlle.runtime.files import check_outputs


def attach(backbone: str, **options: Unpack[AttachOptions]) -> Document:
    """Put heads on a classifier without changing its predictions, save it, and return its description.

    The options are those of `rlle attach`, with underscores for hyphens.
    """
    settings = AttachSettings.checked({"backbone": backbone, **options})
    output = model_path(settings.output)
    check_outputs([output], inputs=[settings.weights, settings.classes])
    stock = prepare_stock(backbone, settings)
    heads = heads_around(*stock.require_layer(), settings.heads, torch.Generator().manual_seed(settings.seed))
    checkpoint = Checkpoint.uncalibrated(stock.with_heads(heads, stock.classes), keeps_layer=True)
    save_checkpoint(checkpoint, output)
    return describe_model(checkpoint.metadata, output)
