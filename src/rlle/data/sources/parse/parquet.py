"""Parquet files, and the features that Hugging Face's `datasets` describes in them."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rlle.data.images.formats import looks_like_image
from rlle.data.items import BrokenItem, FileItem, Item
from rlle.data.sources.parse.columns import LABEL_COLUMNS, Column, header_word, only_element
from rlle.data.sources.parse.file_kinds import is_image_name
from rlle.data.sources.parse.spool import spooled
from rlle.errors import InputError, first_line, is_disk_full

_ROWS_AT_ONCE = 64
_SAMPLED_CELLS = 8
_HIDDEN_LABEL = -1  # As Hugging Face writes it in a test set.


@dataclass(frozen=True)
class ParquetTable:
    """All of a Parquet file but its images' bytes."""

    image_columns: list[str]
    columns: list[Column]
    class_names: dict[str, list[str]]
    """For each column whose feature is a `ClassLabel`."""


def read_parquet(path: str, *, numbered: bool = False) -> ParquetTable:
    """With `numbered`, classes keep their numbers for names."""
    with _opened(path, path) as file:
        schema = file.schema_arrow
        names = {title: class_names(schema, title) for title in schema.names}
        columns = []
        for field in schema:
            is_label = bool(names[field.name]) or header_word(field.name) in LABEL_COLUMNS
            if _is_plain(field.type) or (is_label and not _is_image(schema, field.name)):
                values = file.read([field.name])[0].to_pylist()
                shown = [] if numbered else names[field.name]
                columns.append(Column(field.name, [_text(value, shown, is_label) for value in values]))
        return ParquetTable(_image_columns(file), columns, {title: each for title, each in names.items() if each})


def read_records(data: bytes, path: str) -> list[dict[str, object]]:
    """Return the rows of a file without images, with class names in place of their numbers."""
    with _opened(io.BytesIO(data), path) as file:
        records: list[dict[str, object]] = file.read().to_pylist()
        for title in file.schema_arrow.names:
            if names := class_names(file.schema_arrow, title):
                for record in records:
                    record[title] = _text(record[title], names, is_label=True)
        return records


def image_cells(path: str, column: str) -> Iterator[Any]:
    with _opened(path, path) as file:
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[column]):
            yield from batch[0].to_pylist()


def cell_item(cell: Any, shown: str, folder: Path) -> Item:
    """Wrap bytes, or Hugging Face's `{bytes, path}`. The bytes wait on disk, not in memory."""
    if isinstance(cell, list) and len(cell) > 1:
        return BrokenItem(shown, None, f"the row holds {len(cell)} images, and rlle takes one from each row")
    cell = only_element(cell)
    content = cell["bytes"] if isinstance(cell, dict) else cell
    if content is not None:
        return spooled(shown, None, io.BytesIO(content), len(content))
    if isinstance(cell, dict) and cell.get("path"):
        return FileItem(str(folder / cell["path"]), None)
    return BrokenItem(shown, None, "the row holds no image")


def class_names(schema: Any, column: str) -> list[str]:
    names = _feature(schema, column).get("names")
    return [str(name) for name in names] if isinstance(names, list) else []


@contextmanager
def _opened(content: str | IO[bytes], path: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        if is_disk_full(error):
            raise
        raise InputError(f"Can't read the Parquet file {path}: {first_line(error)}. Copy it again.") from error


def _feature(schema: Any, column: str) -> dict[str, Any]:
    """Return what the metadata says of a column, or of its elements if it holds lists."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        # `List`, `LargeList` and `Sequence` have a `feature`. Older files write a list of one.
        element = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return dict(element)
    except (AttributeError, LookupError, TypeError, ValueError):
        return {}


def _is_image(schema: Any, column: str) -> bool:
    return _feature(schema, column).get("_type") == "Image"


def _image_columns(file: Any) -> list[str]:
    """Go by the metadata. Without it, go by the content, since a column of bytes may also hold hashes or sound."""
    schema = file.schema_arrow
    candidates = [field.name for field in schema if _holds_bytes(field.type)]
    described = [title for title in candidates if _is_image(schema, title)]
    if described or len(candidates) < 2:
        return described or candidates
    return [title for title in candidates if _starts_with_images(file, title)] or candidates[:1]


def _starts_with_images(file: Any, column: str) -> bool:
    for cell in _first_cells(file, column):
        content = (cell["bytes"] or cell.get("path")) if isinstance(cell, dict) else cell
        if isinstance(content, bytes) and (looks_like_image(content) or content.startswith(b"BM")):
            return True
        if isinstance(content, str) and is_image_name(content):
            return True
    return False


def _first_cells(file: Any, column: str) -> list[Any]:
    batch = next(file.iter_batches(_SAMPLED_CELLS, columns=[column]), None)
    return [only_element(cell) for cell in batch[0].to_pylist()] if batch else []


def _holds_bytes(kind: Any) -> bool:
    from pyarrow import types

    if types.is_list(kind) or types.is_large_list(kind):
        return bool(types.is_struct(kind.value_type)) and _holds_bytes(kind.value_type)
    if types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))


def _is_plain(kind: Any) -> bool:
    from pyarrow import types

    tests = (types.is_primitive, types.is_string, types.is_large_string, types.is_string_view, types.is_dictionary)
    return any(test(kind) for test in tests)


def _text(value: object, names: list[str], is_label: bool) -> str:
    value = only_element(value)
    if value is None or (is_label and names and value == _HIDDEN_LABEL):
        return ""
    if isinstance(value, int) and 0 <= value < len(names):
        return names[value]
    return str(value)
