"""`finetune`, from top to bottom."""

from dataclasses import dataclass, replace
from pathlib import Path

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.metadata import Step, TrainingRecord
from rlle.checkpoints.packing import features_fit, without_findable_features
from rlle.checkpoints.storage import save_checkpoint
from rlle.checkpoints.table import TRAINS, ImageTable, Role
from rlle.data.reading import ImageReader
from rlle.data.sources.base import Source
from rlle.finetuning.backbone_modes import train_network
from rlle.finetuning.calibration import Calibrated
from rlle.finetuning.filling import Read, TrainingSources, fill_table
from rlle.finetuning.fit import fingerprint_of, fit_and_calibrate
from rlle.finetuning.notices import (
    announce,
    note_left_out_features,
    warn_of_ignored,
    warn_of_leak,
    warn_of_lost_lessons,
)
from rlle.finetuning.one_class import with_one_class
from rlle.finetuning.own_network import show_accuracy
from rlle.finetuning.patches import keeping_patches, with_new_bank
from rlle.finetuning.plan import Plan, make_plan
from rlle.finetuning.preprocessing import adapt_preprocessing
from rlle.finetuning.rows import as_features
from rlle.finetuning.start import load_start, starting_point, untrained_backbone, with_untrained_heads
from rlle.finetuning.training.resuming import discard_snapshots
from rlle.finetuning.training.trial_step import TrialStep
from rlle.inference.extractor import Extractor
from rlle.models.ensemble import Classifier
from rlle.runtime.device import Compute, choose_compute, give_up_on
from rlle.runtime.events import log, progress
from rlle.settings import FinetuneSettings
from rlle.settings.fields import Trait

# Beyond either, the folds' heads would cost as much as the backbone, and a holdout is large enough anyway.
_MOST_CROSS_FITTED_IMAGES = 50_000
_MOST_CROSS_FITTED_WEIGHTS = 1_000_000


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
    # 1. Decide everything that the user left open.
    items = with_one_class(sources.listed(unlabelled=settings.unlabelled), settings, sources.training.name)
    plan = make_plan(settings, compute, items.training, sources.training.name)

    # 2. Load the network to start from, and see that the device can train it.
    loaded = load_start(plan)
    start = starting_point(loaded.checkpoint, plan)
    if _fails_trial_step(start.classifier, plan, settings.device):
        compute = choose_compute(settings.model_copy(update={"device": "cpu"}))
        plan = make_plan(settings, compute, items.training, sources.training.name)
    announce(settings, plan)
    if not in_experiment:
        warn_of_ignored(settings, plan)
        warn_of_lost_lessons(plan)
    keeps_framing = loaded.checkpoint.bank is not None or _was_framed(loaded.checkpoint)
    wants_whole = plan.novelty == "local" and not keeps_framing
    share_seen = adapt_preprocessing(start, items.training, settings, compute.workers, wants_whole=wants_whole)

    # 3. Fill the table of images.
    extractor = Extractor(start.classifier, compute)
    read: Read = extractor.reader.readable if plan.mode == "scratch" else extractor.extract
    if plan.novelty == "local" and plan.mode == "heads":
        read = keeping_patches(extractor, items.training)
    table = fill_table(plan, start, sources, items, read, out_of_fold=_can_cross_fit(plan, start, len(items.training)))
    if loaded.own_head:
        show_accuracy(loaded.own_head, as_features(table.training_samples, start.classifier.heads.features))

    # 4. Heads that have trained on the held-out images must not predict them.
    head_settings = plan.head_settings
    leaked = sum(bool(row.learnt_by) for row in table.having(Role.HELD_OUT))
    earlier = start.training
    if leaked and earlier and earlier.head_training and not earlier.backbone_saw_images and not sources.calibration:
        log.info("Training the heads afresh: the old ones know %d of the images that are now held out.", leaked)
        head_settings = head_settings.with_training(head_settings.least_training.after(earlier.head_training))
        start = with_untrained_heads(start, start.classifier.classes, plan.heads, plan.seed)
        table = table.with_new_heads()
        leaked = 0
    else:
        warn_of_leak(start, leaked, fingerprint_of(table.training_samples), own_split=not sources.calibration)

    # 5. Train, and calibrate.
    record = _record(plan, start, sources.training, table)
    classifier = start.classifier
    seconds = {"backbone": 0.0, "features": 0.0, "heads": 0.0}
    if plan.mode != "heads":
        network = train_network(plan.model_copy(update={"head_settings": head_settings}), start, table)
        classifier = network.classifier
        table = network.table
        record = record.model_copy(update={"head_training": network.head_training})
        seconds |= network.seconds
    model = Checkpoint(
        classifier=classifier,
        novelty=plan.novelty,
        keeps_layer=start.keeps_layer,
        calibration_precision=compute.precision,
        calibration_data=settings.val or sources.training.name,
        training=record,
        history=(*loaded.checkpoint.history, _step(loaded.checkpoint, table)),
    )
    if plan.novelty == "local":
        banked = with_new_bank(model, table, Extractor(classifier, compute, reader=extractor.reader), plan.seed)
        model = replace(model, bank=banked.bank)
        table = banked.table
    fitted = fit_and_calibrate(model, table, head_settings, compute.device, heads_are_final=plan.mode != "heads")
    seconds["heads"] += fitted.head_seconds

    # 6. Save.
    model = fitted.calibrated.checkpoint
    if in_experiment and model.table:
        model = model.with_table(without_findable_features(model.table))
    elif model.stored_table and not features_fit(len(model.stored_table.digests), classifier.heads.features):
        note_left_out_features()
    save_checkpoint(model, plan.output)
    if plan.mode != "heads":
        discard_snapshots(plan.output, plan.members)
    calibrated = replace(fitted.calibrated, checkpoint=model)
    return Finetuned(plan.output, calibrated, seconds, extractor.reader, leaked, compute, share_seen)


def _was_framed(earlier: Checkpoint) -> bool:
    """Say whether the user chose the framing of the model that this run continues."""
    settings = earlier.training.settings if earlier.training else {}
    return bool(settings.get("framing") or settings.get("resize"))


def _fails_trial_step(classifier: Classifier, plan: Plan, requested_device: str) -> bool:
    if plan.mode == "heads" or plan.compute.device.type == "cpu":
        return False
    from_scratch = plan.mode == "scratch"
    backbone = untrained_backbone(classifier, plan.seed) if from_scratch else classifier.backbone
    trial = TrialStep(backbone, classifier.preprocessing, plan.augment, batch_statistics=from_scratch)
    with progress("Checking the device", 1, "steps") as advance:
        fault = trial.fault_of(plan.compute)
        advance(1)
    return give_up_on(plan.compute.device, fault, requested=requested_device)


def _can_cross_fit(plan: Plan, start: Checkpoint, images: int) -> bool:
    """Weights that trained on unlisted images, or a backbone that trained at all, need the earlier run's split."""
    earlier = start.training
    if earlier is not None and (start.stored_table is None or earlier.backbone_saw_images):
        return False
    weights = start.classifier.heads.weight.numel()
    return plan.out_of_fold and images <= _MOST_CROSS_FITTED_IMAGES and weights <= _MOST_CROSS_FITTED_WEIGHTS


def _record(plan: Plan, start: Checkpoint, source: Source, table: ImageTable) -> TrainingRecord:
    omitted = FinetuneSettings.names_with(Trait.UNRECORDED)
    samples = table.training_samples
    return TrainingRecord(
        data=source.name,
        data_set=source.builtin,
        images=len(samples),
        fingerprint=fingerprint_of(samples),
        repulsion={name: len(rows) for name, rows in table.repulsion.items()},
        settings={name: value for name, value in plan.recorded_settings.items() if name not in omitted},
        head_settings=plan.head_settings,
        head_training=start.training.head_training if start.training else None,
        trained_backbone=plan.mode != "heads" or bool(start.training and start.training.backbone_saw_images),
    )


def _step(earlier: Checkpoint, table: ImageTable) -> Step:
    added = {
        "images": len(table.having(*TRAINS)),
        "held_out": len(table.having(Role.HELD_OUT)),
        "unknown": len(table.having(Role.UNKNOWN)),
    }
    return Step(command="finetune", parent=earlier.file.id if earlier.file else None, added=added)
