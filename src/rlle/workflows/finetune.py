"""`rlle finetune`."""

import time
from typing import Unpack

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.metadata import read_metadata
from rlle.data.opening import open_source, open_sources
from rlle.data.outputs import check_checkpoint_output, check_outputs
from rlle.data.repulsion import DEFAULT_REPULSION, open_repulsion
from rlle.errors import InputError
from rlle.finetuning.pipeline import finetune_model
from rlle.finetuning.plan import DEFAULT_DATA
from rlle.finetuning.preprocessing import TypicalPicture
from rlle.finetuning.recipes import merge_settings
from rlle.finetuning.sources import TrainingSources
from rlle.inference.limits import warn_of_new_model
from rlle.reports.documents import describe_targets, describe_unreadable, header, write_json
from rlle.reports.evaluation import calibration_section
from rlle.reports.schema import FinetuneReport
from rlle.runtime.device import choose_compute
from rlle.runtime.events import log
from rlle.runtime.locks import sole_writer
from rlle.settings import FinetuneSettings, Targets, model_path
from rlle.settings.fields import PathLike
from rlle.settings.keywords import FinetuneOptions


def finetune(*, recipe: PathLike | None = None, **options: Unpack[FinetuneOptions]) -> FinetuneReport:
    """Train heads that agree on the data and disagree elsewhere, calibrate them, save them, and report.

    Args:
        recipe: A YAML file of settings, or the name of one that comes with rlle, such as `laptop`.
        options: The flags of `rlle finetune`, with underscores for hyphens. They overrule the recipe. The usual ones
            are `data`, the training images; `backbone`, the network; and `output`, where to save the model.
    """
    started = time.monotonic()
    settings = merge_settings(recipe, options)
    data = _data_of(settings)
    if not settings.data and data:
        settings = _sparing_own_model(settings)
    output = model_path(settings.output)
    model = model_path(settings.model)
    images = [*settings.data, *settings.unknown, *settings.repulsion, *settings.train, settings.val]
    inputs = [recipe, settings.backbone, settings.weights, settings.classes, *images]
    check_checkpoint_output(output, model=model, inputs=inputs)
    check_outputs([settings.report], inputs=[*inputs, model, output])
    compute = choose_compute(settings)
    sources = TrainingSources(
        training=open_sources(data, "train") if data else None,
        calibration=open_source(settings.val, "val") if settings.val else None,
        repulsion=[open_repulsion(text) for text in settings.repulsion or DEFAULT_REPULSION],
        unknown=open_sources(settings.unknown) if settings.unknown else None,
    )
    with sole_writer(output):
        result = finetune_model(settings, sources, compute)

    checkpoint = result.calibrated.checkpoint
    targets = Targets()
    warn_of_new_model(checkpoint, targets)
    report: FinetuneReport = {
        **header(checkpoint, output, result.compute, **describe_targets(targets)),
        "calibration": calibration_section(result.calibrated, targets),
        "strays": result.strays,
        "training_seconds": {stage: round(seconds, 2) for stage, seconds in result.seconds.items()},
        "share_seen": result.picture.share_seen if result.picture else None,
        "patch_pixels": _patch_pixels(checkpoint, result.picture) if result.picture else None,
        "unreadable": describe_unreadable(result.reader),
        "seconds": round(time.monotonic() - started, 1),
    }
    write_json(report, settings.report)
    return report


def _data_of(settings: FinetuneSettings) -> tuple[str, ...]:
    """Return no source where the run takes the images of `--model`."""
    if settings.data:
        return settings.data
    record = read_metadata(model_path(settings.model)).training if settings.model else None
    return () if record and record.data_set != "digits" else (DEFAULT_DATA,)


def _patch_pixels(model: Checkpoint, picture: TypicalPicture) -> list[int] | None:
    """Return the width and the height of one patch of a `local` model, in a typical picture's own pixels."""
    if model.bank is None:
        return None
    preprocessing = model.classifier.preprocessing
    height, width = preprocessing.resized(picture.size)
    across = preprocessing.size[1] / model.bank.layer.columns / width
    down = preprocessing.size[0] / model.bank.layer.rows / height
    return [round(across * picture.size[0]), round(down * picture.size[1])]


def _sparing_own_model(settings: FinetuneSettings) -> FinetuneSettings:
    """Without `--data` the run trains on digits. Unless `-o` says so, that must not replace a model of other images."""
    path = model_path(None)
    if settings.output or not path.is_file():
        return settings
    try:
        metadata = read_metadata(path)
    except InputError:
        return settings
    record = metadata.training
    if record is None:
        is_own = metadata.members[0].is_users_own
    else:
        is_own = record.data_set != "digits" or bool(record.taught or record.corrected or record.unknown)
    if not is_own:
        return settings
    beside = path.with_name(f"{path.stem}-digits{path.suffix}")
    log.warning("%s is your own model, so it stays. The model of digits goes to %s.", path, beside)
    return settings.model_copy(update={"output": str(beside)})
