"""From a table of images to a calibrated model. `finetune` and `teach` both end here."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.head_settings import HeadSettings, HeadTraining
from rlle.checkpoints.table import CALIBRATES, AddedBy, ImageTable, LearntBy, Role, Row
from rlle.checkpoints.whereabouts import remember_images
from rlle.core.clusters import Clusters, find_clusters
from rlle.core.heads import Heads
from rlle.core.landmarks import Landmarks, find_landmarks
from rlle.core.novelty import PARTS
from rlle.core.patch_novelty import decisive_sections
from rlle.core.prediction import Prediction, Predictor
from rlle.data.items import digest_of, sample_rows
from rlle.errors import InputError
from rlle.finetuning.calibration import Calibrated, calibrated_on
from rlle.finetuning.folds import NO_FOLD, Folds, folds_by_group, numbered_from_zero, outside, predict_out_of_fold
from rlle.finetuning.pool import Pool, TrainedHeads, train_heads
from rlle.finetuning.rows import features_of, group_numbers, labels_of, strangeness_of_rows, strata_of
from rlle.finetuning.splits import FOLDS, assign_folds, hold_out
from rlle.finetuning.start import with_untrained_heads

_LANDMARK_IMAGES = 10_000
_LANDMARK_IMAGES_PER_CLASS = 20
_KEPT_REPULSION_IMAGES = 1024


@dataclass(frozen=True)
class Fitted:
    calibrated: Calibrated
    unseen: list[Row]
    """The calibration images, and then the trial images."""
    prediction: Prediction
    """For each of those, by heads and landmarks that never saw its group."""
    head_seconds: float


def fit_and_calibrate(
    model: Checkpoint,
    table: ImageTable,
    settings: HeadSettings,
    device: torch.device,
    *,
    heads_are_final: bool = False,
    trial: Sequence[Row] = (),
) -> Fitted:
    """Train the model's heads on the table, find its landmarks, and calibrate it. The result holds the table.

    Args:
        model: Its heads are trained in place. Its novelty, its bank and its records carry over.
        table: The rows that train, repel or calibrate must have their features.
        settings: How to train the heads.
        device: Where to train them.
        heads_are_final: They were trained with the backbone, so only the rest is left to do.
        trial: Training images and examples to predict out of fold too, to show how the model does on such images.
    """
    classes = model.classifier.classes
    folds = _calibration_folds(table, model, settings)
    without_fold = (row for row in table.having(Role.CROSS_FITTED) if row.group not in folds)
    table = table.put(replace(row, role=Role.TRAINING, labels_only=False) for row in without_fold)
    calibrating = table.having(*CALIBRATES)
    if not any(row.sets_threshold for row in calibrating):
        raise InputError("That would leave no image to calibrate on. Run `rlle calibrate` on other images first.")
    trial = trial if settings.method != "sub-ensemble" else ()
    folds = numbered_from_zero(_trial_folds(trial, folds, settings.seed) | folds)

    started = time.monotonic()
    trained = None if heads_are_final else _train(model, table, settings, device, folds)
    head_seconds = time.monotonic() - started

    sample = landmark_sample(_training_samples(model, table), classes, settings.seed)
    examples = table.having(Role.UNKNOWN)
    landmarks = _landmarks(model, sample, examples, settings.seed)
    model = replace(model, clusters=clusters_of(model, sample))

    def predict(fold: int, rows: list[Row]) -> Prediction:
        if fold == NO_FOLD or trained is None:
            return _predict(model, model.classifier.heads, landmarks, rows)
        own_landmarks = _landmarks(model, outside(fold, sample, folds), outside(fold, examples, folds), settings.seed)
        prediction = _predict(model, trained.by_fold[fold], own_landmarks, rows)
        lacks_examples = landmarks.has_examples(len(classes)) and not own_landmarks.has_examples(len(classes))
        return _with_resemblance(prediction) if lacks_examples else prediction

    calibration_digests = {row.digest for row in calibrating}
    unseen = [*calibrating, *(row for row in trial if row.digest not in calibration_digests)]
    out_of_fold = predict_out_of_fold(unseen, folds, predict)
    prediction = Prediction.joined(out_of_fold.parts).at(out_of_fold.order)

    model = _recorded(replace(model, landmarks=landmarks), table, settings, trained.training if trained else None)
    model = model.with_table(with_less_repulsion(table.after_training(LearntBy.HEADS)))
    remember_images(table)
    # A few labels that `teach` gave to unlabelled calibration images are no sample to make label sets from.
    with_labels = model.calibration is None or model.calibration.labelled is not None
    if model.calibration:  # Its label sets are of other heads. Without labels, its temperature stays.
        model = replace(model, calibration=replace(model.calibration, labelled=None))
    if model.bank:
        strangeness = strangeness_of_rows(unseen)
        assert strangeness is not None
        labelled = [at for at, row in enumerate(calibrating) if with_labels and row.label]
        labels = labels_of([calibrating[at] for at in labelled], classes)
        judged = decisive_sections(strangeness[labelled], prediction.log_probs[labelled], labels)
        bank = replace(model.bank, decisive=model.bank.decisive | judged)
        model = replace(model, bank=bank)
        prediction = prediction.with_patches(bank, strangeness)
    calibrated = calibrated_on(model, prediction, calibrating, table, with_labels=with_labels)
    return Fitted(calibrated, unseen, prediction, head_seconds)


def clusters_of(model: Checkpoint, rows: Sequence[Row]) -> Clusters | None:
    """Look for several products within a class. That is for inspection: a classifier's classes are its kinds."""
    if not model.kind.learns_labels or (model.kind.tells_classes_apart and not model.sees_patches):
        return None
    rows = sorted({row.digest: row for row in rows if row.features is not None}.values(), key=lambda row: row.digest)
    labels = torch.tensor(strata_of(rows, model.classifier.classes))
    return find_clusters(features_of(rows, model.classifier.heads.features), labels, group_numbers(rows))


def landmark_sample(samples: Sequence[Row], classes: Sequence[str], seed: int) -> list[Row]:
    """Draw the same share of each class, with at least one image of it."""
    wanted = max(_LANDMARK_IMAGES, _LANDMARK_IMAGES_PER_CLASS * len(classes))
    if len(samples) <= wanted:
        return list(samples)
    digests = [row.digest for row in samples]
    left_out = hold_out(digests, strata_of(samples, classes), 1 - wanted / len(samples), seed)
    return [row for row, is_left_out in zip(samples, left_out, strict=True) if not is_left_out]


def with_less_repulsion(table: ImageTable) -> ImageTable:
    """Keep a sample of each repulsion source, which is enough for `teach`."""
    by_source = table.repulsion
    if sum(map(len, by_source.values())) <= _KEPT_REPULSION_IMAGES:
        return table
    kept: dict[bytes, tuple[str, ...]] = {}
    for source, rows in by_source.items():
        for at in sample_rows(len(rows), _KEPT_REPULSION_IMAGES // len(by_source)):
            kept[rows[at].digest] = (*kept.get(rows[at].digest, ()), source)
    table = table.put(replace(row, repels=kept.get(row.digest, ())) for row in table if row.repels)
    return table.without(row for row in table.having(Role.REPULSION) if not row.repels)


def _training_samples(model: Checkpoint, table: ImageTable) -> list[Row]:
    """A model that keeps its pretrained layer trains without labels, even where `calibrate` gave an image one."""
    samples = table.training_samples
    return samples if model.kind.learns_labels else [replace(row, label=None) for row in samples]


def _calibration_folds(table: ImageTable, model: Checkpoint, settings: HeadSettings) -> dict[bytes, int]:
    wanted = table.groups_of(Role.CROSS_FITTED)
    if not wanted or settings.method == "sub-ensemble":
        return {}
    samples = _training_samples(model, table)
    folds = folds_by_group([row.group for row in samples], strata_of(samples, model.classifier.classes), settings.seed)
    return {group: fold for group, fold in folds.items() if group in wanted}


def _trial_folds(trial: Sequence[Row], calibration_folds: Folds, seed: int) -> dict[bytes, int]:
    """The trial images get further folds, so that the calibration's heads have all of them, as the model's do."""
    groups = [row.group for row in trial if row.group not in calibration_folds]
    folds = FOLDS + assign_folds(groups, [0] * len(groups), seed)
    return dict(zip(groups, folds.tolist(), strict=True))


def _train(
    model: Checkpoint, table: ImageTable, settings: HeadSettings, device: torch.device, folds: Folds
) -> TrainedHeads:
    """Return the folds' heads, and all the training that the model's heads have had by now."""
    classifier = model.classifier
    pool = Pool.of(table, settings)
    labels = labels_of(pool.training, classifier.classes) if model.kind.learns_labels else None
    assert labels is not None or not model.kind.learns_labels
    earlier = model.training.head_training if model.training else None
    know_the_folds = any(row.learnt_by == LearntBy.HEADS and row.group in folds for row in table)
    trained = train_heads(classifier.heads, pool, labels, settings, device, {} if know_the_folds else folds)
    total = trained.training.after(earlier)
    if know_the_folds:  # Copies of these heads would know their own fold, so the folds get new ones.
        fresh = with_untrained_heads(model, classifier.classes, settings.heads, settings.seed).classifier.heads
        trained = train_heads(fresh, pool, labels, settings.with_training(total), device, folds)
    return TrainedHeads(trained.by_fold, total)


def _landmarks(model: Checkpoint, sample: Sequence[Row], examples: Sequence[Row], seed: int) -> Landmarks:
    heads = model.classifier.heads
    features = features_of(sample, heads.features)
    labels = labels_of(sample, model.classifier.classes)
    if labels is None:
        labels = Predictor(heads, novelty="total", keeps_layer=model.keeps_layer)(features).labels
    unknown = heads.network_features(features_of(examples, heads.features))
    return find_landmarks(heads.network_features(features), labels, heads.classes, seed, unknown)


def _predict(model: Checkpoint, heads: Heads, landmarks: Landmarks, rows: Sequence[Row]) -> Prediction:
    # A fused novelty is scaled by all the calibration images, so it is computed later, from the evidence.
    predictor = Predictor(
        heads, novelty="total", keeps_layer=model.keeps_layer, landmarks=landmarks, clusters=model.clusters
    )
    return predictor(features_of(rows, heads.features))


def _with_resemblance(prediction: Prediction) -> Prediction:
    """Pad the evidence when a fold has no examples of unknowns."""
    assert prediction.evidence is not None
    # Without examples, the second regression is the first. So the resemblance is the isolation, less one.
    parts = prediction.evidence.parts
    resemblance = parts[:, PARTS.index("isolation"), None] - 1
    return replace(prediction, evidence=replace(prediction.evidence, parts=torch.cat([parts, resemblance], dim=1)))


def _recorded(
    model: Checkpoint, table: ImageTable, settings: HeadSettings, head_training: HeadTraining | None
) -> Checkpoint:
    """Bring the record of the model's training up to date with the table."""
    assert model.training is not None
    samples = table.training_samples
    of_classes = table.having(Role.TRAINING, *CALIBRATES)
    update = {
        "images": len(samples),
        "fingerprint": fingerprint_of(samples),
        "settings": model.training.settings | {"repulsion_weight": settings.weight_for(len(samples))},
        "unknown": len(table.having(Role.UNKNOWN)),
        "taught": sum(row.added_by == AddedBy.TEACH for row in of_classes),
        "corrected": sum(row.corrected for row in table),
        "strays": len(table.having(Role.STRAY)),
        "head_training": head_training or model.training.head_training,
    }
    return replace(model, training=model.training.model_copy(update=update))


def fingerprint_of(samples: Sequence[Row]) -> str:
    return digest_of(*sorted(row.digest for row in samples)).hex()
