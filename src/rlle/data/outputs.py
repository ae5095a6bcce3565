"""Refuse, before any work, an output that can't be written or that would overwrite an input."""

import mimetypes
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from rlle.data.addresses import parse_address
from rlle.data.sources.resolve.patterns import glob_matches
from rlle.errors import InputError
from rlle.runtime.files import check_writable, is_stream
from rlle.settings.fields import PathLike

_STANDARD_INPUT = 0  # Its file descriptor.
_SAVED_MODEL = ("*config.json", "model*", "pytorch_model*")
# A glob passes over these, so an earlier run's output may lie among its images.
_TABLES_AND_REPORTS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".html", ".safetensors")


def check_outputs(outputs: Iterable[PathLike | None], *, inputs: Iterable[PathLike | None] = ()) -> None:
    """An input may be spelt as any source is. No output is an image, so an image in its place is somebody's data."""
    sources = [os.fspath(each) for each in inputs if each]
    written = set()
    for path in (Path(output) for output in outputs if output):
        if path.is_file() and (mimetypes.guess_type(path)[0] or "").startswith("image/"):
            raise InputError(f"Can't write {path}: it would replace an image. Choose another name.")
        if path.resolve() in written or any(_reads(source, path) for source in sources):
            raise InputError(f"Can't write {path}: this command already uses that file. Choose another name.")
        check_writable(path)
        written.add(path.resolve())


def check_checkpoint_output(path: Path, *, model: Path | None, inputs: Iterable[PathLike | None]) -> None:
    """A checkpoint may replace the `model` that it came from, which becomes NAME.bak. That must be no input either."""
    inputs = list(inputs)
    check_outputs([path], inputs=inputs)
    if path.exists() and not is_stream(path):
        check_outputs([f"{path.resolve()}.bak"], inputs=[model, *inputs])


def _reads(source: str, output: Path) -> bool:
    if is_stream(output):
        return False
    if not output.exists():
        return Path(source).resolve() == output.resolve()
    for file in _files_of(source):
        with suppress(OSError, ValueError):
            if os.path.samestat(os.stat(file), output.stat()):  # noqa: PTH116
                return True
    return False


def _files_of(source: str) -> Sequence[PathLike | int]:
    """Return the files that a source, or a backbone such as `hf:FOLDER`, names."""
    library, _, folder = source.partition(":")
    if library in ("hf", "local-dir"):
        return [file for pattern in _SAVED_MODEL for file in Path(folder).expanduser().glob(pattern)]
    path = parse_address(source).path
    if path == "-":
        return [_STANDARD_INPUT]
    if os.path.exists(path):  # noqa: PTH110
        return [path]
    return [match for match in glob_matches(path) if not match.lower().endswith(_TABLES_AND_REPORTS)]
