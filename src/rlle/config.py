"""Every setting, with its default and its limits. Flags, recipes and Python arguments all end up here."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rlle.errors import InputError, did_you_mean

PathLike = str | os.PathLike[str]
Method = Literal["fs-rlle", "rlle", "lle", "map", "sub-ensemble"]
Mode = Literal["auto", "heads", "joint", "scratch"]
Optimizer = Literal["sgd", "adam"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Runtime = Literal["torch", "openvino"]
Novelty = Literal["fused", "epistemic", "total"]
RepulsionSpace = Literal["probabilities", "logits"]
Compilation = Literal["auto", "always", "never"]
Augmentation = Literal["crop", "crop-flip", "shift", "shift-flip", "none"]

DEFAULT_MODEL = "rlle.safetensors"
DEFAULT_HEADS = 10
DEFAULT_FALSE_ALARM = 0.05
DEFAULT_COVERAGE = 0.95
DEFAULT_LEVEL = 0.05
CORRUPTION_IMAGES = 100
HEAD_BATCH_SIZE, LARGEST_HEAD_BATCH = 32, 256
BACKBONE_EPOCHS = {"joint": 3, "scratch": 50}
JOINT_BATCH_SIZE, SCRATCH_BATCH_SIZE = 32, 128
SCRATCH_LR = {"sgd": 0.1, "adam": 1e-3}
MOST_HEADS, MOST_MEMBERS = 1000, 100
# Per source. A frozen backbone runs on a CPU, where each image is dear.
REPULSION_IMAGES = {"heads": 1000, "joint": 10_000, "scratch": 10_000}


def model_path(path: PathLike | None) -> Path:
    """Return the checkpoint to use: the one named, else `$RLLE_MODEL`, else the default file."""
    return Path(path or os.environ.get("RLLE_MODEL") or DEFAULT_MODEL).expanduser()


def check_novelty(novelty: Novelty | None, heads: int) -> None:
    if novelty == "epistemic" and heads == 1:
        raise InputError(
            "--novelty epistemic needs several heads: one has nothing to disagree with. Use fused or total."
        )


def _as_text(value: object) -> object:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _as_channels(value: object) -> object:
    values = value.replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(values, int | float):
        return (values,) * 3
    if isinstance(values, Sequence) and len(values) not in (1, 3):
        raise ValueError("should be one number, or three for red, green and blue")
    return tuple(values) * 3 if isinstance(values, Sequence) and len(values) == 1 else values


def _as_epochs(value: object) -> object:
    if isinstance(value, str):
        return [] if value.strip().lower() == "none" else value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _as_shard(value: object) -> object:
    if isinstance(value, Sequence):
        parts = [str(part).strip() for part in (value.split("/") if isinstance(value, str) else value)]
        if len(parts) == 2 and all(map(str.isdecimal, parts)) and int(parts[0]) < int(parts[1]) < 2**31:
            return tuple(map(int, parts))
    raise ValueError("should be I/N with I from 0 to N - 1, such as 0/4")


Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
BitDepth = Annotated[int, Field(ge=1, le=16)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
NonNegative = Annotated[float, Field(ge=0)]


class Settings(BaseModel):
    """Checked, immutable settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Mapping[str, Any], *, origin: str | None = None) -> Self:
        """Validate `values`, where None means "not given". `origin` names the file that they came from."""
        try:
            return cls(**{k: v for k, v in values.items() if v is not None or k not in cls.model_fields})
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            prefix = f"{origin}: " if origin else ""
            if problem["type"] == "extra_forbidden":
                hint = did_you_mean(key, cls.model_fields, 1)
                raise InputError(f"{prefix}'{key}' is not a setting.{hint}") from None
            name = key if origin else ("-" if len(key) == 1 else "--") + key.replace("_", "-")
            reason = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
            raise InputError(f"{prefix}{name} can't be {problem['input']!r:.80}: {reason}.") from None


class RuntimeSettings(Settings):
    """Where and how a backbone runs."""

    device: str = "auto"
    precision: Precision = "auto"
    batch_size: Count | None = None
    workers: Annotated[int, Field(ge=0, le=256)] | None = None


class ScoreSettings(RuntimeSettings):
    """How predictions become verdicts."""

    model: Text | None = None
    novelty: Novelty | None = None
    false_alarm: Share = DEFAULT_FALSE_ALARM
    coverage: Share = DEFAULT_COVERAGE
    top_k: Count | None = None
    resolution: Count | None = None
    bit_depth: BitDepth | None = None


class StreamSettings(ScoreSettings):
    """What `score` alone takes."""

    runtime: Runtime = "torch"
    shard: Annotated[tuple[int, int], BeforeValidator(_as_shard)] | None = None


class ExportSettings(ScoreSettings):
    output: Text


class EvaluateSettings(ScoreSettings):
    baselines: Texts = ()
    train: Text | None = None
    ambiguous: Text | None = None
    corruptions: bool = False
    corrupted: Text | None = None
    corruption_images: Count | None = None
    require: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    output: Text | None = None
    html: Text | None = None
    plots: Text | None = None


class CalibrateSettings(ScoreSettings):
    unlabelled: bool = False
    output: Text | None = None
    report: Text | None = None


class DriftSettings(ScoreSettings):
    level: Annotated[float, Field(ge=1e-4, lt=1)] = DEFAULT_LEVEL  # The permutation test resolves no less.
    output: Text | None = None


class SelectSettings(ScoreSettings):
    n: Count


class AttachSettings(Settings):
    """Which network gets heads, and how its images are prepared."""

    backbone: Text | None = None
    weights: Text | None = None
    classes: Text | None = None
    heads: Annotated[int, Field(ge=1, le=MOST_HEADS)] = DEFAULT_HEADS
    seed: Seed = 0
    image_size: Annotated[int, Field(ge=8, le=4096)] | None = None
    mean: Annotated[tuple[float, float, float], BeforeValidator(_as_channels)] | None = None
    std: Annotated[tuple[Positive, Positive, Positive], BeforeValidator(_as_channels)] | None = None
    bit_depth: BitDepth | None = None
    output: Text | None = None


class FinetuneSettings(AttachSettings, RuntimeSettings):
    """Everything that `finetune` takes, and so every key of a recipe."""

    model: Text | None = None
    data: Text | None = None
    val: Text | None = None
    repulsion: Texts = ()
    method: Method = "fs-rlle"
    mode: Mode = "auto"
    members: Annotated[int, Field(ge=1, le=MOST_MEMBERS)] = 1
    new_heads: bool = False
    resolution: Count | None = None
    epochs: Count | None = None
    optimizer: Optimizer = "sgd"
    lr_drops: Annotated[tuple[Count, ...], BeforeValidator(_as_epochs)] | None = None
    scratch_decay: NonNegative = 5e-4
    head_epochs: Count = 10
    head_lr: Positive = 1e-3
    backbone_lr: Positive = 1e-5
    repulsion_weight: NonNegative | None = None
    repulsion_space: RepulsionSpace = "probabilities"
    repulsion_images: Count | None = None
    head_steps: Count = 3000
    head_batch_size: Count | None = None
    weight_decay: NonNegative = 0.01
    augment: Augmentation = "crop"
    compile: Compilation = "auto"
    holdout: Share = 0.15
    novelty: Novelty | None = None
    unlabelled: bool = False
    resume: bool = False
    report: Text | None = None


class VectorSettings(Settings):
    method: Literal["fs-rlle", "rlle", "lle", "map"] = "fs-rlle"
    heads: Annotated[int, Field(ge=1, le=MOST_HEADS)] = DEFAULT_HEADS
    members: Annotated[int, Field(ge=1, le=MOST_MEMBERS)] = 1
    hidden: Annotated[tuple[Count, ...], Field(min_length=1)] = (128, 128, 128)
    steps: Count = 3000
    batch_size: Count = 64
    lr: Positive = 1e-3
    weight_decay: NonNegative = 0.01
    repulsion_weight: NonNegative = 0.05  # At 1 / rows, the heads go on agreeing in parts of the box.
    seed: Seed = 0


# The same settings as keyword arguments, for type checkers. A test keeps both in step.


class RuntimeOptions(TypedDict, total=False):
    device: str | None
    precision: Precision | None
    batch_size: int | None
    workers: int | None


class _ModelOptions(RuntimeOptions, total=False):
    model: PathLike | None
    novelty: Novelty | None
    false_alarm: float | None
    bit_depth: int | None
    resolution: int | None


class ScoreOptions(_ModelOptions, total=False):
    coverage: float | None
    top_k: int | None


class StreamOptions(ScoreOptions, total=False):
    runtime: Runtime | None
    shard: str | tuple[int, int] | None


class ExportOptions(TypedDict, total=False):
    model: PathLike | None
    novelty: Novelty | None
    coverage: float | None


class EvaluateOptions(_ModelOptions, total=False):
    coverage: float | None
    baselines: str | Sequence[str] | None
    train: PathLike | None
    ambiguous: PathLike | None
    corruptions: bool | None
    corrupted: PathLike | None
    corruption_images: int | None
    require: str | Sequence[str] | None
    output: PathLike | None
    html: PathLike | None
    plots: PathLike | None


class CalibrateOptions(_ModelOptions, total=False):
    unlabelled: bool | None
    output: PathLike | None
    report: PathLike | None


class DriftOptions(_ModelOptions, total=False):
    level: float | None
    output: PathLike | None


class AttachOptions(TypedDict, total=False):
    weights: PathLike | None
    classes: PathLike | None
    heads: int | None
    seed: int | None
    image_size: int | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    bit_depth: int | None
    output: PathLike | None


class FinetuneOptions(AttachOptions, RuntimeOptions, total=False):
    backbone: str | None
    model: PathLike | None
    data: PathLike | None
    val: PathLike | None
    repulsion: PathLike | Sequence[PathLike] | None
    method: Method | None
    mode: Mode | None
    members: int | None
    new_heads: bool | None
    resolution: int | None
    epochs: int | None
    optimizer: Optimizer | None
    lr_drops: str | Sequence[int] | None
    scratch_decay: float | None
    head_epochs: int | None
    head_lr: float | None
    backbone_lr: float | None
    repulsion_weight: float | None
    repulsion_space: RepulsionSpace | None
    repulsion_images: int | None
    head_steps: int | None
    head_batch_size: int | None
    weight_decay: float | None
    augment: Augmentation | None
    compile: Compilation | None
    holdout: float | None
    novelty: Novelty | None
    unlabelled: bool | None
    resume: bool | None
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
