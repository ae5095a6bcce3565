"""What a protocol works with: images, the workflows, and cells that are computed once."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlle.config import RuntimeSettings, ScoreSettings
from rlle.data.items import Item, digest_of
from rlle.data.opening import SUPPLIED, supplying
from rlle.experiments.images import ImageSets
from rlle.experiments.recipe import repulsion_of
from rlle.models.checkpoint import Checkpoint, load_checkpoint
from rlle.reports.documents import Document, write_json
from rlle.reports.figures import Plot
from rlle.runtime.device import choose_compute
from rlle.runtime.events import log
from rlle.workflows.finetune import finetune
from rlle.workflows.judging import Judge


@dataclass(frozen=True)
class Record:
    """One row of one table, for one seed."""

    table: str
    row: str
    seed: int
    metrics: Mapping[str, float]


@dataclass
class Outcome:
    records: list[Record] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    captions: dict[str, str] = field(default_factory=dict)
    """For each table, what was run."""
    curves: Document = field(default_factory=dict)
    """The numbers behind plots that no table holds."""


@dataclass(frozen=True)
class Trained:
    path: Path
    report: Document


class Bench:
    def __init__(self, folder: Path, images: ImageSets, runtime: RuntimeSettings) -> None:
        self.images, self._folder, self._runtime = images, folder, runtime
        self.compute = choose_compute(runtime)
        self.reused = 0

    def cell(self, name: str, inputs: Document, compute: Callable[[], Document]) -> Document:
        """Return what `compute` gives, or gave in an earlier run with the same `inputs`."""
        path = self._path("cells", name, inputs, ".json")
        try:
            result: Document = json.loads(path.read_bytes())["result"]
            self.reused += 1
        except (OSError, ValueError, KeyError, TypeError):
            log.info("%s", name, extra={"heading": True})
            result = json.loads(json.dumps(compute()))
            write_json({"name": name, "inputs": inputs, "result": result}, path)
        return result

    def inputs(self, data: Iterable[str], **settings: object) -> Document:
        """Return all that decides a cell's result."""
        running = {"precision": self.compute.precision, "device": self.compute.device.type}
        return {"data": self.images.describe(data), **running, "batch_size": self._runtime.batch_size, **settings}

    def finetune(
        self,
        name: str,
        inputs: Document,
        images: Sequence[Item],
        settings: Mapping[str, Any],
        *,
        val: str | None = None,
        resume: bool = True,
    ) -> Trained:
        """Run `rlle finetune` on `images`. An interrupted run goes on from its snapshot."""
        path = self._path("models", name, inputs, ".safetensors")
        options = {**settings, **self._runtime.model_dump(exclude_unset=True)}
        options["repulsion"] = [self.images.source(each) for each in repulsion_of(settings)]
        with supplying(lambda key: self.images[key] if key else images):
            report = finetune(**options, data=SUPPLIED, val=val and self.images.source(val), output=path, resume=resume)
        for replaced in path.parent.glob(f"{path.name}*.bak"):
            replaced.unlink()
        return Trained(path, report)

    def model(
        self,
        name: str,
        inputs: Document,
        images: Sequence[Item],
        settings: Mapping[str, Any],
        *,
        val: str | None = None,
    ) -> Path:
        """The same, unless the checkpoint is there: from another cell, or from a run that stopped while measuring."""
        path = self._path("models", name, inputs, ".safetensors")
        return path if path.exists() else self.finetune(name, inputs, images, settings, val=val).path

    def judge(self, model: Path) -> tuple[Checkpoint, Judge]:
        """Return what `rlle evaluate` measures with."""
        checkpoint = load_checkpoint(model)
        checkpoint.classifier.heads.to(self.compute.device)
        return checkpoint, Judge(checkpoint, ScoreSettings(), self.compute)

    def _path(self, kind: str, name: str, inputs: Document, suffix: str) -> Path:
        key = digest_of(json.dumps(inputs, sort_keys=True)).hex()[:12]
        return self._folder / kind / f"{slug(name)[:100]}-{key}{suffix}"


def slug(text: str) -> str:
    return re.sub(r"\W+", "-", text.lower()).strip("-")
