"""`finetune`, from top to bottom."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.head_settings import HeadSettings
from rlle.checkpoints.metadata import Step, TrainingRecord
from rlle.checkpoints.packing import features_fit, without_findable_features
from rlle.checkpoints.storage import save_checkpoint
from rlle.checkpoints.table import TRAINS, AddedBy, ImageTable, Role
from rlle.data.labels import class_indices
from rlle.data.reading import ImageReader
from rlle.finetuning.calibration import Calibrated
from rlle.finetuning.continuing import require_found
from rlle.finetuning.filling import fill_table
from rlle.finetuning.fit import fingerprint_of, fit_and_calibrate
from rlle.finetuning.leaks import Ready, ready_to_train, require_unseen, require_val_again
from rlle.finetuning.modes import MODES, TrainedNetwork
from rlle.finetuning.notices import (
    announce,
    note_changed_labels,
    note_left_out_features,
    warn_of_ignored,
)
from rlle.finetuning.own_network import show_accuracy
from rlle.finetuning.patches import patch_layer_of, with_new_bank
from rlle.finetuning.plan import Plan, choose_augmentation, choose_mode, make_plan
from rlle.finetuning.preprocessing import TypicalPicture, adapt_preprocessing
from rlle.finetuning.reading import answers_of, read_training_images
from rlle.finetuning.replacing import check_replacement
from rlle.finetuning.roles import note_strays
from rlle.finetuning.rows import as_features
from rlle.finetuning.sources import Listed, TrainingSources
from rlle.finetuning.start import starting_point, untrained_backbone
from rlle.finetuning.task import Task, load_task
from rlle.finetuning.training.resuming import discard_snapshots
from rlle.finetuning.training.trial_step import TrialStep
from rlle.inference.extractor import Extractor
from rlle.runtime.device import Compute, choose_compute, give_up_on
from rlle.runtime.events import progress
from rlle.settings import FinetuneSettings
from rlle.settings.fields import Trait


@dataclass(frozen=True)
class Finetuned:
    path: Path
    calibrated: Calibrated
    seconds: dict[str, float]
    """The time that each stage of training took."""
    reader: ImageReader
    """It knows which images were left out."""
    compute: Compute
    """Where it ran. That is the CPU if the device failed its trial step."""
    picture: TypicalPicture | None
    strays: list[str]
    """The paths of the images that were set aside."""


def finetune_model(
    settings: FinetuneSettings, sources: TrainingSources, compute: Compute, *, in_experiment: bool = False
) -> Finetuned:
    """Train, calibrate and save a model.

    An experiment's runs share their settings, so those without effect don't warn. Its many models are never taught,
    so they don't keep their images' features.
    """
    # 1. Load the network, and decide what the user left open.
    task = replace(load_task(settings, sources, compute.workers), in_experiment=in_experiment)
    plan = make_plan(settings, task, _proven(compute, settings, task))
    announce(settings, task, plan)
    if not in_experiment:
        warn_of_ignored(settings, plan)
        check_replacement(plan.output, partial(answers_of, task, compute.workers), is_named=bool(settings.output))
    start, picture = _checked_start(settings, task, plan)

    # 2. Fill the table of images.
    plan, reading, training = read_training_images(start, task, plan)
    table = fill_table(plan, start, task, training, sources, reading.read, reading.read_repulsion)
    if task.own_head:
        own_rows = [row for row in table.having(*TRAINS, Role.HELD_OUT, Role.STRAY) if row.added_by != AddedBy.TEACH]
        images = as_features(own_rows, start.classifier.heads.features)
        show_accuracy(task.own_head, images)
        if not task.items.calibration and not settings.holdout and (settings.data or not task.past):
            require_unseen(task.own_head, images, task.items.name)
    ready = ready_to_train(plan, start, table, own_split=not task.items.calibration)

    # 3. Train what the mode trains besides the heads.
    network = MODES[plan.mode](plan, ready)
    table = network.table
    parent = task.past.model if task.past else task.earlier
    model = Checkpoint(
        classifier=network.classifier,
        novelty=plan.novelty,
        keeps_layer=start.keeps_layer,
        calibration_precision=plan.compute.precision,
        calibration_data=task.items.calibration_name or task.items.name,
        training=_record(plan, ready, network, task.items),
    )
    if plan.needs_bank:
        extractor = Extractor(model.classifier, plan.compute, None, reading.reader)
        model, table = with_new_bank(model, table, extractor, finds_strays=plan.guards_data)
    model = replace(model, history=(*parent.history, _step(parent, table)))
    strays = [row.path for row in table.having(Role.STRAY)]
    note_strays(strays)

    # 4. Fit the heads, calibrate, and save.
    device = plan.compute.device
    head_settings = _as_trained(ready.head_settings, network)
    fitted = fit_and_calibrate(model, table, head_settings, device, heads_are_final=network.heads_are_final)
    if task.own_head and plan.kind.learns_labels:
        note_changed_labels(task.own_head, ready.table, fitted, by_choice=task.is_trained)
    calibrated = replace(fitted.calibrated, checkpoint=_saved(fitted.calibrated.checkpoint, plan, in_experiment))
    seconds = {"backbone": 0.0, "features": 0.0, "heads": 0.0} | network.seconds
    seconds["heads"] += fitted.head_seconds
    return Finetuned(plan.output, calibrated, seconds, reading.reader, plan.compute, picture, strays)


def _checked_start(settings: FinetuneSettings, task: Task, plan: Plan) -> tuple[Checkpoint, TypicalPicture | None]:
    """Return the model to train, once all that can be refused without a pass over the images has been."""
    require_val_again(settings, task)
    before = task.earlier.classifier.preprocessing
    start = starting_point(settings, task, plan)
    picture = adapt_preprocessing(start, settings, task, plan)
    class_indices(task.items.calibration, start.classifier.classes, task.items.calibration_name)
    if plan.needs_bank:
        patch_layer_of(start.classifier, plan.compute)
    if task.past:
        sees_alike = (
            start.classifier.preprocessing.model_copy(update={"longest": before.longest}).described()
            == before.described()
        )
        features_hold = plan.mode == "heads" and not settings.backbone and sees_alike
        require_found(task.past, features_hold=features_hold, needs_patches=plan.needs_bank)
    return start, picture


def _proven(compute: Compute, settings: FinetuneSettings, task: Task) -> Compute:
    """Return the CPU in place of an accelerator that would train the backbone, and fails its trial step."""
    mode = choose_mode(settings, task, compute)
    if mode == "heads" or compute.device.type == "cpu":
        return compute
    classifier = task.earlier.classifier
    from_scratch = mode == "scratch"
    backbone = untrained_backbone(classifier, settings.seed) if from_scratch else classifier.backbone
    augmentation = choose_augmentation(settings, task, mode)
    trial = TrialStep(backbone, classifier.preprocessing, augmentation, batch_statistics=from_scratch)
    with progress("Checking the device", 1, "steps") as advance:
        fault = trial.fault_of(compute)
        advance(1)
    if give_up_on(compute.device, fault, requested=settings.device):
        return choose_compute(settings.model_copy(update={"device": "cpu"}))
    return compute


def _as_trained(settings: HeadSettings, network: TrainedNetwork) -> HeadSettings:
    return settings.unexposed() if network.mode == "heads" else settings


def _saved(model: Checkpoint, plan: Plan, in_experiment: bool) -> Checkpoint:
    if in_experiment and model.table:
        model = model.with_table(without_findable_features(model.table))
    elif model.stored_table and not features_fit(len(model.stored_table.digests), model.classifier.heads.features):
        note_left_out_features()
    save_checkpoint(model, plan.output)
    if plan.mode != "heads":
        discard_snapshots(plan.output, plan.members)
    return model


def _record(plan: Plan, ready: Ready, network: TrainedNetwork, items: Listed) -> TrainingRecord:
    omitted = FinetuneSettings.names_with(Trait.UNRECORDED)
    samples = ready.table.training_samples
    earlier = ready.model.training
    settings = plan.recorded_settings | {"mode": network.mode}
    return TrainingRecord(
        data=items.name,
        data_set=items.data_set,
        images=len(samples),
        fingerprint=fingerprint_of(samples),
        repulsion={name: len(rows) for name, rows in ready.table.repulsion.items()},
        settings={name: value for name, value in settings.items() if name not in omitted},
        head_settings=_as_trained(plan.head_settings, network),
        head_training=network.head_training,
        trained_backbone=network.mode != "heads" or bool(earlier and earlier.backbone_saw_images),
    )


def _step(earlier: Checkpoint, table: ImageTable) -> Step:
    added = {
        "images": len(table.having(*TRAINS)),
        "held_out": len(table.having(Role.HELD_OUT)),
        "unknown": len(table.having(Role.UNKNOWN)),
    }
    return Step(command="finetune", parent=earlier.file.id if earlier.file else None, added=added)
