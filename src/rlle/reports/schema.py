"""The shape of every report. The JSON, the gates and the HTML page all follow it. docs/output.md explains the keys.

Reports are plain dictionaries at run time. A figure that needs labels, a calibration or several classes is None
without them.
"""

from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin, get_type_hints

from typing_extensions import TypedDict, is_typeddict

SCHEMA = 1

# Keys that differ from run to run. `outline` is told each kind's names.
OodName = Annotated[str, "ood"]
ScoreName = Annotated[str, "score"]
ClassName = Annotated[str, "class"]
Corruption = Annotated[str, "corruption"]
Severity = Annotated[str, "severity"]
SeverityOrClean = Annotated[str, "severity or clean"]


Verdicts = dict[Literal["ok", "ambiguous", "unknown"], float]


class Backbone(TypedDict):
    requested: str
    loaded: str
    library: str
    architecture: str
    features: int
    revision: str | None


class Step(TypedDict):
    command: str
    parent: str | None
    added: dict[str, int]
    new_classes: list[str]


class ModelInfo(TypedDict):
    path: str
    id: str
    history: list[Step]
    feature_bytes: int
    format: int
    written_by: str
    backbone: Backbone
    members: int
    heads: int
    classes: list[str]
    parameters: dict[Literal["backbone", "heads"], int]
    keeps_layer: bool
    novelty: str
    # These three are the checkpoint's own records, whose schema is its metadata's.
    preprocessing: dict[str, Any]
    calibration: dict[str, Any] | None
    training: dict[str, Any] | None


class Header(TypedDict):
    schema: int
    model: ModelInfo
    environment: dict[str, str]
    targets: dict[str, float]


class Unreadable(TypedDict):
    path: str
    error: str


class Interval(TypedDict):
    low: float
    high: float


class Change(Interval):
    """A figure of the new model less that of the old one, on the same images."""

    value: float


class Classification(TypedDict):
    n: int
    accuracy: float | None
    nll: float | None
    ece: float | None
    brier: float | None
    aurc: float | None
    nll_raw: float | None
    ece_raw: float | None


class CalibrationSection(Classification):
    temperature: float
    novelty_threshold: float | None
    ok_share: float
    ok_error: float | None
    trained_on: int | None


class CalibrateReport(Header):
    calibration: CalibrationSection
    strays: list[str]
    """The paths of the images that this command set aside."""
    unreadable: list[Unreadable]
    seconds: float


class FinetuneReport(CalibrateReport):
    training_seconds: dict[str, float]
    share_seen: float | None
    patch_pixels: list[int] | None


class BeforeAndAfter(TypedDict):
    n: int
    before: float | None
    after: float | None
    groups: int
    before_count: int | None
    after_count: int | None
    change: Change | None
    too_few: bool


Comparisons = dict[Literal["accuracy", "taught_accuracy", "unknowns_caught"], BeforeAndAfter]


class Taught(TypedDict):
    images: int
    corrected: int
    unknown: int
    checked: int
    forgotten: int
    mistakes: int
    """How many of the lesson's images the model had wrong before."""
    new_classes: list[str]


class TeachReport(CalibrateReport):
    taught: Taught
    comparison: Comparisons


class ClassFigures(TypedDict):
    n: int
    accuracy: float | None
    false_alarm_rate: float | None
    coverage: float | None


Estimate = Literal["accuracy", "false_alarm_rate", "coverage", "ok_share", "ok_error", "nll", "ece", "brier", "aurc"]


class Passed(TypedDict):
    """The share of some images that is `ok` with each label, and the upper end of its interval."""

    passed: dict[ClassName, float] | None
    passed_high: dict[ClassName, float] | None


class PassedByClass(TypedDict):
    passed: dict[ClassName, dict[ClassName, float] | None] | None
    passed_high: dict[ClassName, dict[ClassName, float] | None] | None


class InDistribution(Classification, PassedByClass):
    source: str
    groups: int | None
    """How many groups the intervals count. None if the model's `--groups` joins no images."""
    false_alarm_rate: float | None
    coverage: float | None
    mean_set_size: float | None
    verdicts: Verdicts | None
    ok_share: float | None
    ok_error: float | None
    trained_on: int | None
    per_class: dict[ClassName, ClassFigures] | None
    confusion: dict[ClassName, dict[ClassName, int]] | None
    intervals: dict[Estimate, Interval | None]


class Detection(TypedDict):
    auroc: float
    aupr_in: float
    aupr_out: float
    id_flagged_at_95_ood_caught: float
    ood_missed_at_95_id_kept: float
    intervals: dict[Literal["auroc"], Interval]


class Comparison(TypedDict):
    scores: dict[ScoreName, Detection | None]


class ImageSet(TypedDict):
    source: str
    n: int
    groups: int | None
    verdicts: Verdicts | None
    trained_on: int | None


class OodSet(ImageSet, Comparison, Passed):
    caught: float | None
    ok_share: float | None
    intervals: dict[Literal["caught", "ok_share"], Interval | None]


class OperatingPoint(TypedDict):
    """What one value of a flag gives."""

    target: float
    ok_share: float
    ok_error: float | None
    false_alarm_rate: float
    caught: dict[OodName, float]
    unknowns_ok: dict[OodName, float]


class OperatingPoints(TypedDict):
    false_alarm: list[OperatingPoint] | None
    max_error: list[OperatingPoint] | None


class Ambiguous(ImageSet):
    aleatoric_auroc: float | None
    ood: dict[OodName, Comparison]


ShiftFigure = Literal["accuracy", "nll", "ece", "nll_raw", "ece_raw", "unknown"]
Shift = dict[ShiftFigure, float | None]


class Corruptions(TypedDict):
    source: str
    n: int
    mean: Shift
    by_severity: dict[SeverityOrClean, Shift]
    by_corruption: dict[Corruption, dict[Severity, Shift]]


class ComparedFigures(TypedDict):
    accuracy: float | None
    ok_share: float | None
    ok_error: float | None
    false_alarm_rate: float | None


class Against(ComparedFigures):
    """The earlier model, and its figures on the `n` test images that both models could read."""

    model: ModelInfo
    n: int
    new_classes: list[str]
    ood: dict[OodName, dict[Literal["caught", "ok_share"], float | None]]
    shared_classes: ComparedFigures


class FigureChanges(TypedDict):
    accuracy: Change | None
    ok_share: Change | None
    ok_error: Change | None
    false_alarm_rate: Change | None


class Changes(FigureChanges):
    labels_changed: Change
    """The share of all the images, with those of the OOD sets, whose label differs between the two models."""
    ood: dict[OodName, dict[Literal["caught", "ok_share"], Change | None]]
    shared_classes: FigureChanges
    """Without the images of classes that the earlier model lacks."""


class GateResult(TypedDict):
    expression: str
    value: float
    limit: float
    passed: bool


class EvaluateReport(Header):
    novelty_threshold: float | None
    in_distribution: InDistribution
    ood: dict[OodName, OodSet]
    operating_points: OperatingPoints
    ambiguous: NotRequired[Ambiguous]
    corruptions: NotRequired[Corruptions]
    against: NotRequired[Against]
    change: NotRequired[Changes]
    unreadable: list[Unreadable]
    warnings: list[str]
    gates: list[GateResult]


class PermutationTest(TypedDict):
    effect_size: float
    p_value: float


class ClassMix(PermutationTest):
    changed: bool
    shares: dict[str, dict[Literal["calibration", "batch"], float]]


class Drift(PermutationTest):
    n: int
    drift: bool
    unknown: float
    class_mix: ClassMix


class DriftReport(Header, Drift):
    source: str
    unreadable: list[Unreadable]


class ExportReport(TypedDict):
    schema: int
    model: ModelInfo
    path: str
    bytes: int
    largest_differences: dict[str, float]


class RunReport(TypedDict):
    """The keys inside these entries depend on the recipe. docs/experiments.md explains them."""

    schema: int
    name: str
    preset: str
    overrides: list[str]
    folder: str
    environment: dict[str, str]
    recipe: dict[str, Any]
    data: dict[str, dict[str, Any]]
    local_copies: dict[str, int]
    tables: dict[str, dict[str, Any]]
    claims: list[dict[str, Any]]
    curves: dict[str, Any]
    plots: list[str]
    seconds: float


def outline(kind: Any, names: Mapping[Any, Iterable[str]]) -> Any:
    """Return a report of type `kind` that has every key, and None for every figure."""
    if is_typeddict(kind):
        return {key: outline(each, names) for key, each in get_type_hints(kind, include_extras=True).items()}
    if get_origin(kind) in (Union, UnionType, NotRequired):
        return outline(get_args(kind)[0], names)
    if get_origin(kind) is dict:
        keys, values = get_args(kind)
        return dict.fromkeys(
            get_args(keys) if get_origin(keys) is Literal else names.get(keys, ()), outline(values, names)
        )
    return None
