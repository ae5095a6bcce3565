"""What a protocol works with: its images, training and scoring, and cells that are computed once."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rlle
from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.storage import save_checkpoint
from rlle.data.items import Item, digest_of
from rlle.data.labels import training_classes
from rlle.data.repulsion import DEFAULT_REPULSION, open_repulsion
from rlle.data.sources.base import Source
from rlle.experiments.images import ImageSets
from rlle.experiments.recipe import Document, repulsion_of
from rlle.experiments.trained import TrainedNetwork
from rlle.finetuning.pipeline import Finetuned, finetune_model
from rlle.finetuning.recalibrating import offer_images, recalibrate
from rlle.finetuning.recipes import merge_settings
from rlle.finetuning.sources import TrainingSources
from rlle.inference.extractor import Extractor
from rlle.inference.scorer import Scorer
from rlle.reports.documents import write_json
from rlle.reports.figures import Plot
from rlle.runtime.device import choose_compute
from rlle.runtime.events import log
from rlle.runtime.versions import code_digest
from rlle.settings import FinetuneSettings, RuntimeSettings, ScorerSettings


@dataclass(frozen=True)
class Measurement:
    """One row of one table, for one seed."""

    table: str
    row: str
    seed: int
    metrics: Mapping[str, float]


@dataclass
class Outcome:
    measurements: list[Measurement] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    captions: dict[str, str] = field(default_factory=dict)
    """For each table, what was run."""
    curves: Document = field(default_factory=dict)
    """The numbers behind plots that no table holds."""


class Runner:
    def __init__(self, folder: Path, images: ImageSets, runtime: RuntimeSettings) -> None:
        self.images, self._folder, self._runtime = images, folder, runtime
        self.compute = choose_compute(runtime)
        self.reused: set[Path] = set()
        """The cells that an earlier run had finished."""
        self._computed: set[Path] = set()

    def cell(self, name: str, inputs: Document, compute: Callable[[], Document]) -> Document:
        """Return what `compute` gives, or gave in an earlier run with the same `inputs`."""
        path = self._path("cells", name, inputs, ".json")
        try:
            result: Document = json.loads(path.read_bytes())["result"]
            self.reused |= {path} - self._computed
        except (OSError, ValueError, KeyError, TypeError):
            log.info("%s", name, extra={"heading": True})
            result = json.loads(json.dumps(compute()))
            write_json({"name": name, "inputs": inputs, "result": result}, path)
            self._computed.add(path)
        return result

    def inputs(self, data: Iterable[str], **settings: object) -> Document:
        """Return all that decides a cell's result."""
        running = {"precision": self.compute.precision, "device": self.compute.device.type}
        return {"data": self.images.describe(data), **running, "batch_size": self._runtime.batch_size, **settings}

    def finetune(
        self, name: str, inputs: Document, images: Sequence[Item], settings: Mapping[str, Any], **own: object
    ) -> Finetuned:
        """Finetune on `images`, with the protocol's `own` settings on top. An interrupted run resumes."""
        path = self._path("models", name, inputs, ".safetensors")
        own = {"data": name, "output": path, "resume": True} | own
        options = merge_settings(None, {**settings, **self._runtime.model_dump(exclude_unset=True), **own})
        sources = TrainingSources(
            Source(name, iter(images)),
            self.images.source(options.val) if options.val else None,
            [*map(self.images.repulsion, repulsion_of(settings))] or [*map(open_repulsion, DEFAULT_REPULSION)],
        )
        result = finetune_model(options, sources, choose_compute(options), in_experiment=True)
        if result.compute.device != self.compute.device:  # It failed its trial step, so it should not score either.
            self._runtime = self._runtime.model_copy(update={"device": "cpu"})
            self.compute = choose_compute(self._runtime)
        for replaced in path.parent.glob(f"{path.name}*.bak"):
            replaced.unlink()
        return result

    def model(
        self, name: str, inputs: Document, images: Sequence[Item], settings: Mapping[str, Any], val: str | None = None
    ) -> Path:
        """Finetune, unless the checkpoint exists: from another cell, or from a run that stopped while measuring."""
        path = self._path("models", name, inputs, ".safetensors")
        return path if path.exists() else self.finetune(name, inputs, images, settings, val=val).path

    def trained_model(self, name: str, inputs: Document, network: TrainedNetwork, train: str, val: str) -> Path:
        """Save a published network as a checkpoint for the classes of `train`, calibrated on `val`."""
        path = self._path("models", name, inputs, ".safetensors")
        if not path.exists():
            classifier = network.classifier(self.images.root, training_classes(self.images[train], train))
            features = Extractor(classifier, self.compute).extract(self.images[val], val).require_any(val)
            model = Checkpoint.uncalibrated(classifier)
            chosen = offer_images(model, features, {}, val, self.compute.precision, finds_strays=False)
            calibrated = recalibrate(model, chosen, self.compute.precision)
            save_checkpoint(calibrated.checkpoint, path)
        return path

    def scorer(self, model: Path) -> Scorer:
        """No protocol counts verdicts, so the rate is one that any calibration can give."""
        return Scorer.from_settings(ScorerSettings(model=str(model), false_alarm=0.5, **self._runtime.model_dump()))

    def _path(self, kind: str, name: str, inputs: Document, suffix: str) -> Path:
        # A recipe names only what differs from the defaults, so those and the code are part of the key too.
        made_by = (
            rlle.__version__,
            code_digest(("**/*.py",), ("timm", "torch", "torchvision", "transformers")),
            FinetuneSettings().model_dump_json(),
        )
        key = digest_of(json.dumps(inputs, sort_keys=True), *made_by).hex()[:12]
        return self._folder / kind / f"{slug(name)[:100]}-{key}{suffix}"


def slug(text: str) -> str:
    return re.sub(r"\W+", "-", text.lower()).strip("-")
