"""The settings as typed keyword arguments. `make generated` writes this file: do not edit it."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from rlle.settings.fields import PathLike


class RuntimeOptions(TypedDict, total=False):
    device: str | None
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] | None
    batch_size: int | None
    workers: int | None


class ModelOptions(TypedDict, total=False):
    model: PathLike | None
    novelty: Literal["fused", "guided", "trained", "local", "epistemic", "total"] | None
    bit_depth: int | None
    resolution: int | None


class TeachOptions(RuntimeOptions, total=False):
    model: PathLike | None
    data: PathLike | Sequence[PathLike] | None
    unknown: PathLike | Sequence[PathLike] | None
    forget: PathLike | Sequence[PathLike] | None
    groups: str | None
    train: PathLike | Sequence[PathLike] | None
    val: PathLike | None
    output: PathLike | None
    report: PathLike | None


class ExportOptions(ModelOptions, total=False):
    false_alarm: float | None
    coverage: float | None
    per_class: bool | None
    max_error: float | None
    error_confidence: float | None
    float32: bool | None


class DriftOptions(RuntimeOptions, ModelOptions, total=False):
    false_alarm: float | None
    level: float | None
    output: PathLike | None


class CalibrateOptions(RuntimeOptions, ModelOptions, total=False):
    false_alarm: float | None
    coverage: float | None
    groups: str | None
    unlabelled: bool | None
    output: PathLike | None
    report: PathLike | None


class EvaluateOptions(RuntimeOptions, ModelOptions, total=False):
    false_alarm: float | None
    coverage: float | None
    per_class: bool | None
    max_error: float | None
    error_confidence: float | None
    require: str | Sequence[str] | None
    against: PathLike | None
    output: PathLike | None
    rows: PathLike | None
    html: PathLike | None
    plots: PathLike | None
    baselines: str | Sequence[str] | None
    train: PathLike | None
    ambiguous: PathLike | None
    corruptions: bool | None
    corrupted: PathLike | None
    corruption_images: int | None


class ReviewOptions(RuntimeOptions, ModelOptions, total=False):
    false_alarm: float | None
    coverage: float | None
    per_class: bool | None
    max_error: float | None
    error_confidence: float | None
    n: int | None
    labels: bool | None
    output: PathLike | None
    train: PathLike | Sequence[PathLike] | None


class ScorerOptions(RuntimeOptions, total=False):
    novelty: Literal["fused", "guided", "trained", "local", "epistemic", "total"] | None
    bit_depth: int | None
    resolution: int | None
    false_alarm: float | None
    coverage: float | None
    per_class: bool | None
    max_error: float | None
    error_confidence: float | None
    top_k: int | None
    runtime: Literal["torch", "openvino"] | None


class SelectOptions(RuntimeOptions, ModelOptions, total=False):
    false_alarm: float | None
    coverage: float | None
    per_class: bool | None
    max_error: float | None
    error_confidence: float | None
    top_k: int | None


class ScoreOptions(ScorerOptions, SelectOptions, total=False):
    shard: str | tuple[int, int] | None


class ServeOptions(ScorerOptions, SelectOptions, total=False):
    host: str | None
    port: int | None
    keep: PathLike | None
    keep_limit: int | None
    reload: bool | None
    max_pixels: int | None
    max_body: float | None
    max_queue: int | None
    drift_window: int | None
    level: float | None


class AttachOptions(TypedDict, total=False):
    weights: PathLike | None
    classes: PathLike | None
    image_size: int | None
    framing: Literal["crop", "squash", "pad"] | None
    resize: int | None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None
    mean: str | float | Sequence[float] | None
    std: str | float | Sequence[float] | None
    bit_depth: int | None
    seed: int | None
    output: PathLike | None
    heads: int | None
    data: PathLike | Sequence[PathLike] | None


class FinetuneOptions(AttachOptions, RuntimeOptions, ModelOptions, total=False):
    members: int | None
    new_heads: bool | None
    head_lr: float | None
    weight_decay: float | None
    repulsion_space: Literal["probabilities", "logits"] | None
    optimizer: Literal["sgd", "adam"] | None
    scratch_decay: float | None
    compile: Literal["auto", "always", "never"] | None
    resume: bool | None
    backbone: PathLike | None
    unknown: PathLike | Sequence[PathLike] | None
    train: PathLike | Sequence[PathLike] | None
    val: PathLike | None
    holdout: float | None
    groups: str | None
    unlabelled: bool | None
    repulsion: PathLike | Sequence[PathLike] | None
    repulsion_images: int | None
    method: Literal["fs-rlle", "rlle", "lle", "map", "sub-ensemble"] | None
    mode: Literal["auto", "heads", "branch", "joint", "scratch"] | None
    epochs: int | None
    head_epochs: int | None
    head_steps: int | None
    augment: Literal["crop", "crop-flip", "shift", "shift-flip", "none"] | None
    exposure_weight: float | None
    head_batch_size: int | None
    backbone_lr: float | None
    repulsion_weight: float | str | None
    lr_drops: str | int | Sequence[int] | None
    report: PathLike | None


class VectorOptions(TypedDict, total=False):
    method: Literal["fs-rlle", "rlle", "lle", "map"] | None
    heads: int | None
    members: int | None
    hidden: Sequence[int] | None
    steps: int | None
    batch_size: int | None
    lr: float | None
    weight_decay: float | None
    repulsion_weight: float | None
    seed: int | None
