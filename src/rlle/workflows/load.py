"""`rlle.load` and `rlle.save`."""

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.storage import load_checkpoint, save_checkpoint
from rlle.errors import InputError
from rlle.finetuning.replacing import check_replacement
from rlle.models.ensemble import Classifier
from rlle.runtime.files import check_writable
from rlle.runtime.locks import sole_writer
from rlle.settings import model_path
from rlle.settings.fields import PathLike


def load(model: PathLike | None = None) -> Classifier:
    """Return a checkpoint's network, on the CPU and in evaluation mode. For verdicts, use `Scorer`.

    Args:
        model: The checkpoint. By default it is `$RLLE_MODEL`, else rlle.safetensors.
    """
    checkpoint = load_checkpoint(model_path(model))
    checkpoint.classifier.keeps_layer = checkpoint.keeps_layer
    return checkpoint.classifier


def save(classifier: Classifier, output: PathLike | None = None) -> None:
    """Write a network that came from `load`. It has no calibration, since its weights may have changed.

    Args:
        classifier: The network, whose `classes` name its outputs.
        output: Where to save the checkpoint. By default it is `$RLLE_MODEL`, else rlle.safetensors.
    """
    if not isinstance(classifier, Classifier):
        raise InputError("Only a Classifier from rlle.load can be saved: a checkpoint must name its architecture.")
    if classifier.heads.classes != len(classifier.classes):
        raise InputError(
            f"The heads have {classifier.heads.classes} outputs for {len(classifier.classes)} class names. "
            "Set `classes` to match."
        )
    path = model_path(output)
    check_writable(path)
    with sole_writer(path):
        check_replacement(path, is_named=output is not None)
        save_checkpoint(Checkpoint.uncalibrated(classifier, keeps_layer=classifier.keeps_layer), path)
