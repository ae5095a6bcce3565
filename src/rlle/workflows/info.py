"""`rlle info`."""

from rlle.config import PathLike, model_path
from rlle.models.metadata import read_metadata
from rlle.reports.documents import Document, describe_model


def info(model: PathLike | None = None) -> Document:
    """Describe a checkpoint, without loading its weights."""
    path = model_path(model)
    return describe_model(read_metadata(path), path)
