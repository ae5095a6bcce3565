"""The main job on built-in data: learn some digits, and call the others unknown."""

from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from rlle.config import RuntimeOptions
from rlle.data.items import Item
from rlle.data.opening import open_source
from rlle.data.pixels import Decoding
from rlle.errors import InputError
from rlle.reports.documents import Document
from rlle.reports.rows import Score
from rlle.runtime.files import atomic_write, check_writable
from rlle.workflows.evaluate import evaluate
from rlle.workflows.finetune import finetune
from rlle.workflows.score import score

KNOWN_DIGITS = "0123456"
BACKBONE = "resnet18.a1_in1k"
IMAGE_SIZE = 96  # The digits have 8 x 8 pixels, so the backbone's usual 224 would only cost time.

_MARKER = ".rlle-demo"


@dataclass(frozen=True)
class Demo:
    """The steps, one at a time, so that the caller can show each result as it comes."""

    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "digits.safetensors"

    def write_images(self) -> None:
        """Write `train/` and `test/` of the known digits, `unseen/` of the others, and a mixed `inbox/`."""
        marker = self.folder / _MARKER
        check_writable(marker)
        if self.folder.is_dir() and any(self.folder.iterdir()) and not marker.exists():
            raise InputError(f"{self.folder} holds other files. Name a new or empty folder with -o.")
        self.folder.mkdir(parents=True, exist_ok=True)
        marker.touch()
        for item in open_source("builtin:digits:train"):
            if str(item.label) in KNOWN_DIGITS:
                self._write(item, f"train/{item.label}/{_number(item)}")
        in_inbox = set()
        for item in open_source("builtin:digits:test"):
            known = str(item.label) in KNOWN_DIGITS
            self._write(item, f"{'test' if known else 'unseen'}/{item.label}/{_number(item)}")
            if item.label not in in_inbox:  # The first of each digit, whatever the model makes of it.
                in_inbox.add(item.label)
                self._write(item, f"inbox/digit-{item.label}")

    def finetune(self, **runtime: Unpack[RuntimeOptions]) -> Document:
        data = self.folder / "train"
        return finetune(backbone=BACKBONE, data=data, image_size=IMAGE_SIZE, output=self.model, **runtime)

    def evaluate(self, **runtime: Unpack[RuntimeOptions]) -> Document:
        unseen, report = self.folder / "unseen", self.folder / "report.json"
        return evaluate(self.folder / "test", model=self.model, ood=[unseen], output=report, **runtime)

    def score(self, **runtime: Unpack[RuntimeOptions]) -> list[Score]:
        return list(score(self.folder / "inbox", model=self.model, **runtime))

    def _write(self, item: Item, name: str) -> None:
        with atomic_write(self.folder / f"{name}.png") as file:
            item.open(Decoding()).save(file, "PNG")


def _number(item: Item) -> str:
    return item.path.rpartition("#")[2].zfill(4)
