"""What a file is, by its name or its first bytes: an image, a picture that rlle can't read, or something else."""

import posixpath
from collections.abc import Callable, Collection

from rlle.data.images.formats import (
    CONVERT,
    IMAGE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    looks_like_image,
    unsupported_format,
)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".xlsx", ".xlsm", ".xls", ".ods")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_MISNAMED = "misnamed image"
_CONTAINER = "archive or shard"

# There is often one of these for each image, so they are not opened to see what they are.
_ANNOTATION_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".xml", ".cls", ".yaml", ".yml", ".md", ".xmp", "metadata.parquet")
# At the top of a data set these are its paper, its download or its statistics. In a class they hold its pictures.
_ONLY_IN_A_CLASS = {
    "PDF": (".pdf",),
    "NumPy": (".npy",),
    _CONTAINER: (".zip", ".7z", ".rar", ".npz", ".parquet", *TAR_SUFFIXES),
}


def is_hidden(name: str) -> bool:
    """Tell the files and folders that operating systems and tools leave among people's images."""
    return (name.startswith(".") and name not in (".", "..")) or name in ("__MACOSX", "@eaDir")


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def unread_kind(name: str, read_start: Callable[[], bytes], *, in_class: bool) -> str | None:
    """Name the kind of picture in a file that is not taken for an image. Return None if it seems to hold none."""
    name = posixpath.basename(name).lower()
    if name.endswith(_ANNOTATION_SUFFIXES):
        return None
    for kind, suffixes in _ONLY_IN_A_CLASS.items():
        if name.endswith(suffixes):
            return kind if in_class else None
    for kind, suffixes in UNSUPPORTED_SUFFIXES.items():
        if name.endswith(suffixes):
            return kind
    start = read_start()
    return unsupported_format(start) or (_MISNAMED if looks_like_image(start) else None)


def why_unread(kind: str) -> str:
    if kind == _MISNAMED:
        return "an image whose name does not end as an image's does, such as in .jpg"
    if kind == _CONTAINER:
        return "an archive or shard inside the source; unpack it, or name it as a source"
    return f"rlle does not read {kind} files. {CONVERT}"


def companions(paths: Collection[str]) -> set[str]:
    """Return the files that only go with an image of the same name, as a camera's raw file goes with its JPEG."""
    stems = {posixpath.splitext(path)[0] for path in paths if is_image_name(path)}
    return {path for path in paths if not is_image_name(path) and _is_named_after(path, stems)}


def _is_named_after(path: str, stems: set[str]) -> bool:
    stem, suffix = posixpath.splitext(path)
    return bool(suffix) and (stem in stems or posixpath.splitext(stem)[0] in stems)
