"""A whole checkpoint as one ONNX graph, from pixels to p-values. docs/export.md describes the file."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlle import __version__
from rlle.checkpoints.checkpoint import Checkpoint
from rlle.core.calibration import temper
from rlle.core.novelty import FUSIONS, LEAST_EPISTEMIC
from rlle.core.prediction import Prediction
from rlle.core.uncertainty import log_epistemic
from rlle.errors import RlleError, first_line
from rlle.inference.encoder import Encoded, Encoder, PatchTap
from rlle.inference.limits import thresholds_of
from rlle.inference.onnx.graph import example_pixels, import_extra, to_onnx
from rlle.settings import ExportSettings, Targets

_TOLERANCE = 0.01
_TIE = 1e-5
_CHECKED_IMAGES = 5
_NEVER = 2.0  # JSON has no infinity.


class _ExportedModel(nn.Module):
    """The code that `score` runs, as one module. `dtype` stands in for float64."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoder = Encoder.plain(checkpoint.classifier, PatchTap.of(checkpoint))
        self.heads = checkpoint.classifier.heads
        self._predict, self._calibration, self._novelty = checkpoint.predict, checkpoint.calibration, checkpoint.novelty
        self._dtype, self._in_logs = dtype, dtype == torch.float32
        self.outputs = ["probabilities", "total", "aleatoric", "epistemic", "novelty"]
        if calibration := self._calibration:
            self.outputs.append("p_value")
            scores = calibration.scores["novelty"]
            if self._in_logs and self._novelty == "epistemic":
                scores = scores.clamp_min(LEAST_EPISTEMIC).log()
            self._ranked = scores.to(dtype)
            self._scales = calibration.scales and calibration.scales.to(dtype)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features, strangeness = self._extract(pixels)
        with _Portable(self._dtype):
            prediction = self._predict.at_once(features, strangeness)
            novelty, rank = self._from_logs(prediction, features) if self._in_logs else (prediction.novelty,) * 2
            # It may be one of the uncertainties, and torch 2.9 gives one tensor only one name.
            novelty = torch.maximum(novelty, novelty)
            if (calibration := self._calibration) is None:
                return prediction.log_probs.exp(), *prediction.uncertainty, novelty
            p_values = (1 + (self._ranked >= rank[:, None]).double().sum(1)) / (1 + len(calibration))
            probabilities = temper(prediction.log_probs, calibration.temperature).exp()
        return probabilities, *prediction.uncertainty, novelty, p_values

    def _extract(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        encoded = Encoded(**self.encoder(pixels))
        return encoded.features, encoded.strangeness

    def _from_logs(self, prediction: Prediction, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the novelty and what it is ranked by, where the disagreement may be too small for float32."""
        disagreement = log_epistemic(self.heads(features)).clamp_min(math.log(LEAST_EPISTEMIC))
        if self._novelty in FUSIONS and prediction.evidence is not None:
            parts = torch.cat([disagreement[:, None], prediction.evidence.parts[:, 1:]], dim=1)
            evidence = replace(prediction.evidence, parts=parts)
            prediction = replace(prediction, evidence=evidence).by(self._novelty, self._scales)
        return prediction.novelty, disagreement if self._novelty == "epistemic" else prediction.novelty

    def expected(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return what `score` gives, by its own route: the backbone in float32, and the scores in float64."""
        with torch.no_grad():
            prediction = self._predict(*self._extract(pixels))
        temperature = self._calibration.temperature if self._calibration else 1.0
        return {"probabilities": temper(prediction.log_probs, temperature).exp(), **prediction.scores}


def _is_small(x: Tensor) -> Tensor:
    """Mark where three terms of a series are more exact than the plain formula."""
    return x.abs() < float(torch.finfo(x.dtype).eps ** 0.25)


def _expm1(x: Tensor) -> Tensor:
    return torch.where(_is_small(x), x + x * x / 2 + x * x * x / 6, x.exp() - 1)


def _log1p(x: Tensor) -> Tensor:
    return torch.where(_is_small(x), x - x * x / 2 + x * x * x / 3, (1 + x).log())


class _Portable(TorchFunctionMode):
    """Replaces the operators that ONNX lacks. The exporter's exp(x) - 1 would round a small `epistemic` to zero."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        replacements: dict[object, Callable[..., Tensor]] = {
            Tensor.expm1: _expm1,
            Tensor.log1p: _log1p,
            Tensor.double: lambda x: x.to(self._dtype),
            torch.cdist: self._distances,
        }
        return replacements.get(function, function)(*arguments, **(options or {}))

    def _distances(self, first: Tensor, second: Tensor, p: float = 2, **_: object) -> Tensor:
        assert p == 2  # Under a mode of the caller's, such as a default device, PyTorch passes its defaults on.
        first, second = first.to(self._dtype), second.to(self._dtype)
        squares = first.square().sum(1)[:, None] + second.square().sum(1) - 2 * first @ second.T
        return squares.clamp_min(0).sqrt().float()


def require_exporter() -> None:
    for name in ("onnxscript", "onnxruntime"):
        import_extra(name, extra="onnx", purpose="Exporting")


def export_checkpoint(checkpoint: Checkpoint, settings: ExportSettings) -> tuple[bytes, dict[str, float]]:
    """Return the file's content, and each output's largest difference between ONNX Runtime and PyTorch."""
    module = _ExportedModel(checkpoint, torch.float32 if settings.float32 else torch.float64)
    model = to_onnx(module, checkpoint.classifier.preprocessing.size, module.outputs, any_batch=True)
    for key, value in _description(checkpoint, settings).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    content: bytes = model.SerializeToString()
    return content, _checked(content, module, checkpoint)


def _description(checkpoint: Checkpoint, targets: Targets) -> dict[str, Any]:
    calibration, thresholds = checkpoint.calibration, thresholds_of(checkpoint, targets)
    label_set = max_error = None
    if thresholds and thresholds.nonconformity is not None:
        least = (1 - thresholds.nonconformity).clamp_min(0).tolist()
        is_shared = len(set(least)) == 1 and not targets.per_class
        label_set = {"coverage": targets.coverage, "least_probability": least[0] if is_shared else least}
    if thresholds and targets.max_error:
        max_error = {
            "share": targets.max_error,
            "confidence": targets.error_confidence,
            "false_alarm": targets.false_alarm,
            "least_confidence": min(math.exp(thresholds.log_confidence), _NEVER),
        }
    return {
        "written_by": f"rlle {__version__}",
        "classes": checkpoint.classifier.classes,
        "preprocessing": checkpoint.classifier.preprocessing.described(),
        "novelty": checkpoint.novelty,
        "calibration_images": len(calibration or ()),
        "least_confidence": calibration.least_confidence if calibration else 0.0,
        "label_set": label_set,
        "max_error": max_error,
    }


def _checked(content: bytes, module: _ExportedModel, checkpoint: Checkpoint) -> dict[str, float]:
    runtime = import_extra("onnxruntime", extra="onnx", purpose="Exporting")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    pixels = example_pixels(checkpoint.classifier.preprocessing.size, _CHECKED_IMAGES)
    try:
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        batches = [session.run(module.outputs, {"pixels": batch.numpy()}) for batch in (pixels[:1], pixels[1:])]
    except Exception as error:  # Its exceptions share no base class.
        raise RlleError(f"ONNX Runtime can't run the exported model: {first_line(error)}.") from error
    columns = zip(module.outputs, *batches, strict=True)
    actual = {name: torch.cat(list(map(torch.from_numpy, parts))) for name, *parts in columns}
    expected = module.expected(pixels)
    # Where two classes tie, rounding decides which of them an image is judged against.
    probabilities = expected["probabilities"]
    is_tied = (probabilities > probabilities.amax(1, keepdim=True) - _TIE).sum(1) > 1
    expected["novelty"] = torch.where(is_tied, actual["novelty"], expected["novelty"])
    if checkpoint.calibration:  # Rounding may move a rank, so any will do that a novelty close by has.
        close = [actual["novelty"].double(), *(expected["novelty"] * (1 + sign * _TOLERANCE) for sign in (-1, 1))]
        expected["p_value"] = actual["p_value"].clamp(
            *checkpoint.calibration.p_values(torch.stack(close)).aminmax(dim=0)
        )
    differences = {name: (actual[name] - values).abs().max().item() for name, values in expected.items()}
    for name, difference in differences.items():
        if not difference <= _TOLERANCE * max(expected[name].abs().max().item(), 1e-12):
            raise RlleError(
                f"The exported model's {name} is off by {difference:.3g} in ONNX Runtime. Nothing was written."
            )
    return differences
