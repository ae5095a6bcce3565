"""The description inside a checkpoint, and how to read it without torch. docs/checkpoint.md has the format."""

import hashlib
import json
import math
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, ValidationError
from safetensors import SafetensorError

from rlle.checkpoints.head_settings import HeadSettings, HeadTraining
from rlle.core.kinds import Kind
from rlle.data.images.preprocessing import Preprocessing
from rlle.errors import InputError, NewerFormatError, first_line
from rlle.models.origin import Origin, Record
from rlle.runtime.tensor_files import open_tensors
from rlle.settings.fields import Positive

FORMAT_VERSION = 5
METADATA_KEY = "rlle"
MAX_HEADER_BYTES = 32 << 20
_FLOAT32_BYTES = 4
# This is the last field of the JSON object, and its checksum covers the text before it. It is not a second entry of the
# file's metadata, because safetensors writes those in any order, and equal models must give equal files.
_CHECKSUM_FIELD = ', "metadata_checksum": "'
_FIRST_FORMAT_WITH_CHECKSUM_FIELD = 5


class Member(Origin):
    """One backbone with its heads. A deep ensemble has several."""

    heads: int = Field(ge=1)
    features: int = Field(ge=1)
    backbone_parameters: int


class CalibrationRecord(Record):
    images: int = Field(ge=1)
    """Those that set the threshold."""
    labelled: bool
    """It gives label sets."""
    temperature: Positive
    precision: str
    data: str | None = None
    out_of_fold: bool = False
    least_confidence: float = Field(default=0.0, ge=0, le=1)


class BankRecord(Record):
    """The layer that a bank's patches come from, and the grid that it gives."""

    layer: str
    rows: int = Field(ge=1)
    columns: int = Field(ge=1)
    channels: int = Field(ge=1)


class TrainingRecord(Record):
    data: str
    data_set: str | None
    """The data set's name, if it is a built-in one."""
    images: int
    fingerprint: str
    """Identifies the images that were trained on."""
    repulsion: dict[str, int]
    """The number of images from each source, under the name of what was really used."""
    settings: dict[str, JsonValue]
    unknown: int = 0
    """The number of examples of unknowns."""
    taught: int = 0
    """The number of labelled images that came from `teach`."""
    corrected: int = 0
    """The number of images whose label `teach` changed."""
    strays: int = 0
    """The number of images that were set aside."""
    head_settings: HeadSettings | None = None
    """A loaded checkpoint always has them. Formats 1 to 3 don't store them."""
    head_training: HeadTraining | None = None
    """What would give new heads as much training as these have had, in all runs."""
    trained_backbone: bool | None = None
    """Whether this or an earlier run changed the backbone. Formats 1 and 2 don't say."""

    @property
    def backbone_saw_images(self) -> bool:
        if self.trained_backbone is None:
            return self.settings.get("mode") != "heads" or self.settings.get("model") is not None
        return self.trained_backbone

    @property
    def sources(self) -> list[str]:
        """The training images' sources. From format 5 on, a file has only their last names."""
        typed = self.settings.get("data") or self.data
        return [str(each) for each in (typed if isinstance(typed, list) else [typed])]

    @property
    def groups(self) -> str:
        """The column or the pattern of `--groups`; empty if near-copies were found by their features."""
        return str(self.settings.get("groups") or "")


class Step(Record):
    """One command in a model's history."""

    command: Literal["finetune", "teach", "calibrate"]
    parent: str | None
    """The id of the model that it started from; None for a new network."""
    added: dict[str, int]
    """Numbers of images, by their kind. docs/checkpoint.md lists the kinds."""
    new_classes: tuple[str, ...] = ()


class Metadata(Record):
    format: int
    written_by: str
    members: tuple[Member, ...] = Field(min_length=1)
    preprocessing: Preprocessing
    classes: tuple[str, ...] = Field(min_length=1)
    keeps_layer: bool
    novelty: str
    calibration: CalibrationRecord | None
    training: TrainingRecord | None
    id: str | None = None
    """Files from before 0.4.0 have none, and no history."""
    history: tuple[Step, ...] = ()
    feature_bytes: int = 0
    """The size of the features in the table of images."""
    bank: BankRecord | None = None
    handed_on: bool = False
    """`export` wrote it, without its table of images."""
    checksum: str | None = None
    """The SHA-256 of the tensors. Files from before format 3 have none."""

    @property
    def kind(self) -> Kind:
        return Kind.of(len(self.classes), keeps_layer=self.keeps_layer)

    def to_json(self) -> str:
        # Not pydantic's encoder, which refuses the names of folders that are not valid UTF-8.
        return json.dumps(self.model_dump(), allow_nan=False)

    def stored(self) -> dict[str, str]:
        """Return the file's own metadata: this description, and a checksum of its text."""
        text = self.to_json()
        return {METADATA_KEY: text[:-1] + _CHECKSUM_FIELD + _checksum_of(text[:-1]) + '"}'}


def _checksum_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def damaged(path: Path, reason: str) -> InputError:
    backup = f", or use {path.name}.bak" if Path(f"{path}.bak").is_file() else ""
    return InputError(f"The checkpoint {path} is damaged: {reason}. Copy it again{backup}.")


@contextmanager
def open_checkpoint(path: Path, framework: str) -> Iterator[tuple[Metadata, Any]]:
    """Yield a checkpoint's checked description and its safetensors handle."""
    _check_header(path)
    with ExitStack() as stack:
        try:
            handle = stack.enter_context(open_tensors(path, framework))
        except SafetensorError as error:
            raise damaged(path, f"it is cut short or corrupt ({first_line(error)})") from error
        metadata = _parse(path, (handle.metadata() or {}).get(METADATA_KEY))
        if metadata.format == 3 and "manifest.features" in handle.keys():  # noqa: SIM118
            count = math.prod(handle.get_slice("manifest.features").get_shape())
            metadata = metadata.model_copy(update={"feature_bytes": _FLOAT32_BYTES * count})
        yield metadata, handle


def read_metadata(path: Path) -> Metadata:
    with open_checkpoint(path, "numpy") as (metadata, _):
        return metadata


def _not_a_checkpoint(path: Path) -> InputError:
    return InputError(
        f"{path} is not an rlle checkpoint. If it holds a network's weights, make one with "
        f"`rlle attach --backbone NAME --weights {path}`."
    )


def _check_header(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except FileNotFoundError as error:
        raise InputError(
            f"There is no checkpoint at {path}. Name one with --model, or make one with `rlle finetune --data FOLDER`."
        ) from error
    except OSError as error:
        raise InputError(f"Can't read the checkpoint {path}: {first_line(error)}.") from error
    if start[8:] != b"{":
        raise _not_a_checkpoint(path)
    if struct.unpack("<Q", start[:8])[0] > MAX_HEADER_BYTES:
        raise InputError(f"{path} is refused: its metadata is over the limit of {MAX_HEADER_BYTES >> 20} MiB.")


def _parse(path: Path, text: str | None) -> Metadata:
    if text is None:
        raise _not_a_checkpoint(path)
    try:
        fields = json.loads(text)
        if fields["format"] > FORMAT_VERSION:
            raise NewerFormatError(
                f"{path} has checkpoint format {fields['format']}, and this rlle reads up to format "
                f"{FORMAT_VERSION}. Upgrade rlle."
            )
        metadata = Metadata.model_validate(fields)
        covered, field, stated = text.rpartition(_CHECKSUM_FIELD)
        if (field or metadata.format >= _FIRST_FORMAT_WITH_CHECKSUM_FIELD) and stated != _checksum_of(covered) + '"}':
            raise damaged(path, "its metadata doesn't match its checksum")
        return metadata
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise damaged(path, f"its metadata has a missing or wrong '{field}'") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, "its metadata can't be read") from error
