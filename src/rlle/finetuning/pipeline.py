"""`finetune`, from top to bottom."""

from dataclasses import dataclass, replace
from pathlib import Path

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.head_settings import HeadSettings
from rlle.checkpoints.metadata import Step, TrainingRecord
from rlle.checkpoints.packing import features_fit, without_findable_features
from rlle.checkpoints.storage import save_checkpoint
from rlle.checkpoints.table import TRAINS, ImageTable, Role
from rlle.data.reading import ImageReader
from rlle.data.sources.base import Source
from rlle.finetuning.calibration import Calibrated
from rlle.finetuning.filling import Read, fill_table
from rlle.finetuning.fit import fingerprint_of, fit_and_calibrate
from rlle.finetuning.leaks import Ready, ready_to_train, require_unseen, require_val_again
from rlle.finetuning.modes import MODES, TrainedNetwork
from rlle.finetuning.notices import (
    announce,
    note_changed_labels,
    note_left_out_features,
    warn_of_ignored,
    warn_of_lost_lessons,
)
from rlle.finetuning.own_network import show_accuracy
from rlle.finetuning.patches import keeping_patches, patch_layer_of, with_new_bank
from rlle.finetuning.plan import Plan, choose_augmentation, choose_mode, make_plan
from rlle.finetuning.preprocessing import adapt_preprocessing
from rlle.finetuning.rows import as_features
from rlle.finetuning.sources import TrainingSources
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
    leaked: int
    """How many of the calibration images the heads are known to have trained on."""
    compute: Compute
    """Where it ran. That is the CPU if the device failed its trial step."""
    share_seen: float | None
    """How much of a typical training picture the backbone gets."""


def finetune_model(
    settings: FinetuneSettings, sources: TrainingSources, compute: Compute, *, in_experiment: bool = False
) -> Finetuned:
    """Train, calibrate and save a model.

    An experiment's runs share their settings, so those without effect don't warn. Its many models are never taught,
    so they don't keep their images' features.
    """
    # 1. Load the network, and decide what the user left open.
    task = load_task(settings, sources)
    plan = make_plan(settings, task, _proven(compute, settings, task))
    announce(settings, task, plan)
    if not in_experiment:
        warn_of_ignored(settings, plan)
        warn_of_lost_lessons(settings, task, plan)
    require_val_again(settings, task)
    start = starting_point(settings, task, plan)
    share_seen = adapt_preprocessing(start, settings, task, plan)
    if plan.needs_bank:  # A backbone without patches is refused before any work.
        patch_layer_of(start.classifier, plan.compute)

    # 2. Fill the table of images.
    extractor = Extractor(start.classifier, plan.compute)
    table = fill_table(plan, start, sources, task.items, *_ways_to_read(extractor, task, plan))
    if task.own_head:
        images = as_features(table.having(*TRAINS, Role.HELD_OUT), start.classifier.heads.features)
        show_accuracy(task.own_head, images)
        if not settings.val and not settings.holdout:
            require_unseen(task.own_head, images, sources.training.name)
    ready = ready_to_train(plan, start, table, own_split=not sources.calibration)

    # 3. Train what the mode trains besides the heads.
    network = MODES[plan.mode](plan, ready)
    table = network.table
    model = Checkpoint(
        classifier=network.classifier,
        novelty=plan.novelty,
        keeps_layer=start.keeps_layer,
        calibration_precision=plan.compute.precision,
        calibration_data=settings.val or sources.training.name,
        training=_record(plan, ready, network, sources.training),
        history=(*task.earlier.history, _step(task.earlier, table)),
    )
    if plan.needs_bank:
        model, table = with_new_bank(model, table, Extractor(model.classifier, plan.compute, None, extractor.reader))

    # 4. Fit the heads, calibrate, and save.
    device = plan.compute.device
    head_settings = _as_trained(ready.head_settings, network)
    fitted = fit_and_calibrate(model, table, head_settings, device, heads_are_final=network.heads_are_final)
    if task.own_head and plan.kind.learns_labels:
        note_changed_labels(task.own_head, ready.table, fitted, by_choice=task.is_trained)
    calibrated = replace(fitted.calibrated, checkpoint=_saved(fitted.calibrated.checkpoint, plan, in_experiment))
    seconds = {"backbone": 0.0, "features": 0.0, "heads": 0.0} | network.seconds
    seconds["heads"] += fitted.head_seconds
    return Finetuned(plan.output, calibrated, seconds, extractor.reader, ready.leaked, plan.compute, share_seen)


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


def _ways_to_read(extractor: Extractor, task: Task, plan: Plan) -> tuple[Read, Read]:
    """Return how to read the images of the classes, and the repulsion images. Features that go unused are spared."""
    without_features = extractor.reader.readable
    if plan.mode == "scratch":  # The backbone is still random.
        return without_features, without_features
    if plan.mode == "branch":  # Its heads never train on the frozen network.
        return extractor.extract, without_features
    if plan.mode == "heads" and plan.needs_bank:
        return keeping_patches(extractor, task.items.training), extractor.extract
    return extractor.extract, extractor.extract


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


def _record(plan: Plan, ready: Ready, network: TrainedNetwork, source: Source) -> TrainingRecord:
    omitted = FinetuneSettings.names_with(Trait.UNRECORDED)
    samples = ready.table.training_samples
    earlier = ready.model.training
    settings = plan.recorded_settings | {"mode": network.mode}
    return TrainingRecord(
        data=source.name,
        data_set=source.builtin,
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
