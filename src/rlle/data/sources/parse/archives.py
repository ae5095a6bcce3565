"""Zip and tar files, read in place: nothing is unpacked under its own name."""

import io
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from chardet import EncodingEra

from rlle.data.images.formats import SIGNATURE_BYTES
from rlle.data.items import MAX_FILE_BYTES, BrokenItem, EncodedItem, check_size
from rlle.data.sources.parse.file_kinds import TABLE_SUFFIXES, is_hidden, is_image_name
from rlle.data.sources.parse.spool import SliceItem, spooled
from rlle.errors import InputError, UnreadableImageError, first_line, is_disk_full
from rlle.runtime.files import encoding_of, warnings_of_guess

ARCHIVE_FAULTS = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError)

_MAX_SIDECAR_BYTES = 1 << 20
_ZIP_UTF8_FLAG = 0x800

# Each file of an archive by its name there. Not all of them are images.
Members = list[tuple[str, EncodedItem]]


@dataclass(frozen=True)
class Contents:
    members: Members
    """In the order in which the archive stores them. A name may come more than once."""
    warnings: tuple[str, ...] = ()


class _Reopened(io.RawIOBase):
    """A file that is open only while it is read, since hundreds of shards can't each hold one open."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path.absolute(), 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        start = self._path.stat().st_size if whence == io.SEEK_END else self._position if whence else 0
        self._position = max(0, start + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        with self._path.open("rb") as file:
            file.seek(self._position)
            data = file.read(size)
        self._position += len(data)
        return data


class _Archive(zipfile.ZipFile):
    """A zip file whose pickle is its path. A worker process reads its list of members once."""

    def __init__(self, path: Path) -> None:
        super().__init__(_Reopened(path))
        self._path = path.absolute()

    def __reduce__(self) -> tuple[Any, ...]:
        return _archive_in_worker, (self._path,)


@lru_cache(maxsize=8)
def _archive_in_worker(path: Path) -> _Archive:
    return _Archive(path)


@dataclass(frozen=True, slots=True, eq=False)
class _ZipItem(EncodedItem):
    archive: _Archive
    entry: zipfile.ZipInfo

    def read(self) -> bytes:
        check_size(self.entry.file_size)
        return self.read_start(self.entry.file_size + 1)  # Bounded, in case the stated size is false.

    def read_start(self, size: int) -> bytes:
        try:
            with self.archive.open(self.entry) as member:
                return member.read(size)
        except (*ARCHIVE_FAULTS, OSError, RuntimeError) as error:
            reason = "it is encrypted" if self.entry.flag_bits & 1 else first_line(error)
            raise UnreadableImageError(f"can't be unpacked: {reason}") from error


@dataclass(frozen=True, slots=True, eq=False)
class _UnkeptItem(BrokenItem):
    """A large file of a compressed tar that is no image and no table. Its start still tells what it is."""

    start: bytes

    def read_start(self, size: int) -> bytes:
        return self.start[:size]


def read_archive(path: str) -> Contents:
    try:
        return _zip_contents(path) if path.lower().endswith(".zip") else Contents(list(_tar_members(path)))
    except (*ARCHIVE_FAULTS, OSError) as error:
        if is_disk_full(error):
            raise
        raise InputError(f"Can't read the archive {path}: {first_line(error)}. Copy it again.") from error


def in_order_of_name(members: Members) -> Members:
    """Sort them as a walk through the unpacked folder would."""
    return sorted(members, key=lambda member: member[0].split("/"))


def read_members(path: str) -> Members:
    return in_order_of_name(read_archive(path).members)


def _tidy(name: str) -> str | None:
    """Return a member's name with plain slashes, or None if it is an operating system's litter."""
    tidied = posixpath.normpath(name.replace("\\", "/")).lstrip("/")
    return None if any(map(is_hidden, tidied.split("/"))) else tidied


def _zip_contents(path: str) -> Contents:
    archive = _Archive(Path(path))
    files = [entry for entry in archive.infolist() if not entry.is_dir()]
    # macOS writes names in UTF-8, and Windows in its DOS code page. Neither says so, and zipfile assumes cp437.
    unmarked = {entry: entry.filename.encode("cp437") for entry in files if not _states_encoding(entry)}
    encoding = encoding_of(b"\n".join(unmarked.values()), EncodingEra.MODERN_WEB | EncodingEra.DOS) or "cp437"
    decoded = {entry: name.decode(encoding, "replace") for entry, name in unmarked.items()}
    members: Members = []
    for entry in files:
        if name := _tidy(decoded.get(entry, entry.filename)):
            members.append((name, _ZipItem(f"{path}#{name}", None, archive, entry)))
    remedy = "unpack it, and name the folder"
    return Contents(members, warnings_of_guess(f"the names in {path}", encoding, "\n".join(decoded.values()), remedy))


def _states_encoding(entry: zipfile.ZipInfo) -> bool:
    """By a flag, or by a second name in UTF-8, which zipfile prefers from Python 3.12 on."""
    return bool(entry.flag_bits & _ZIP_UTF8_FLAG) or entry.filename != entry.orig_filename


def _tar_members(path: str) -> Iterator[tuple[str, EncodedItem]]:
    files: dict[str, EncodedItem] = {}
    links: list[tuple[str, str]] = []
    with tarfile.open(path) as archive:
        # A compressed tar can only be read from the start, so what is needed is copied out on the way.
        compressed = not hasattr(archive.fileobj, "raw")
        for entry in archive:
            if not (name := _tidy(entry.name)):
                continue
            if entry.issym() or entry.islnk():
                folder = posixpath.dirname(name) if entry.issym() else ""
                links.append((name, posixpath.normpath(posixpath.join(folder, entry.linkname))))
            elif entry.isfile() and (item := _tar_item(archive, entry, f"{path}#{name}", Path(path), compressed)):
                files[name] = item
                yield name, item
        _check_end(archive, compressed=compressed)
    for name, target in links:
        broken = BrokenItem(f"{path}#{name}", None, "it is a link to something outside the archive")
        yield name, replace(files.get(target, broken), path=broken.path)


def _check_end(archive: tarfile.TarFile, *, compressed: bool) -> None:
    """tarfile takes a cut or a damaged header for the end, which would drop images in silence."""
    file = archive.fileobj
    if compressed:
        while file.read(1 << 20):  # The decompressor verifies its checksum at the very end.
            pass
        return
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it is cut short or damaged")


def _tar_item(
    archive: tarfile.TarFile, entry: tarfile.TarInfo, shown: str, file: Path, compressed: bool
) -> EncodedItem | None:
    if not compressed or entry.size > MAX_FILE_BYTES:  # An item that is too large refuses to be read.
        return SliceItem(shown, None, file, entry.offset_data, entry.size)
    content = archive.extractfile(entry)
    if content is None:
        return None
    is_needed = is_image_name(entry.name) or entry.name.lower().endswith(TABLE_SUFFIXES)
    if is_needed or entry.size <= _MAX_SIDECAR_BYTES:
        return spooled(shown, None, content, entry.size)
    return _UnkeptItem(shown, None, "its name is not that of an image", content.read(SIGNATURE_BYTES))
