"""`rlle info`."""

from rlle.checkpoints.identity import id_of_file
from rlle.checkpoints.metadata import read_metadata
from rlle.reports.documents import describe_model
from rlle.reports.schema import ModelInfo
from rlle.settings import model_path
from rlle.settings.fields import PathLike


def info(model: PathLike | None = None) -> ModelInfo:
    """Describe a checkpoint, without loading its weights.

    Args:
        model: The checkpoint. By default it is `$RLLE_MODEL`, or else `rlle.safetensors`.
    """
    path = model_path(model)
    metadata = read_metadata(path)
    return describe_model(metadata.model_copy(update={"id": id_of_file(metadata, path)}), path)
