"""A checkpoint travels, so it names no folder or image of the machine that made it. A source's last name stays."""

import re
from collections.abc import Iterable
from pathlib import Path

from pydantic import JsonValue

from rlle.checkpoints.metadata import Member, Metadata, TrainingRecord
from rlle.data.images.formats import IMAGE_SUFFIXES
from rlle.errors import listing

_SOURCES = ("data", "val", "train", "unknown", "repulsion", "model", "weights", "classes")
_NETWORK_FOLDER = re.compile(r"(hf:|local-dir:|timm:local-dir:)?(.*)", re.DOTALL)
_HUB_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.@-]+")


def last_name(source: str) -> str:
    """Return `train` for `/data/acme/train/`. An image's own name may be a person's, so it goes too."""
    name = re.split(r"[/\\]", source.rstrip("/\\"))[-1]
    is_image = any(suffix in IMAGE_SUFFIXES for suffix in re.findall(r"\.\w+", name.lower()))
    return "images" if is_image else name


def last_names(sources: Iterable[str]) -> list[str]:
    """Names that were different stay different."""
    names: list[str] = []
    for name in map(last_name, sources):
        names.append(f"{name} ({len(names) + 1})" if name in names else name)
    return names


def without_paths(metadata: Metadata) -> Metadata:
    record = metadata.training
    calibration = metadata.calibration
    short = _record_without_paths(record) if record else None
    if calibration and calibration.data:
        is_own_split = record and short and calibration.data == record.data
        name = short.data if short and is_own_split else last_name(calibration.data)
        calibration = calibration.model_copy(update={"data": name})
    members = tuple(map(_member_without_paths, metadata.members))
    return metadata.model_copy(update={"training": short, "calibration": calibration, "members": members})


def _record_without_paths(record: TrainingRecord) -> TrainingRecord:
    settings = {name: _shortened(value) if name in _SOURCES else value for name, value in record.settings.items()}
    if isinstance(settings.get("backbone"), str):
        settings["backbone"] = _network_name(str(settings["backbone"]))
    names = list(dict.fromkeys(map(last_name, record.sources)))
    update = {
        "data": last_name(record.data) if len(record.sources) == 1 else listing(names, 3),
        "repulsion": dict(zip(last_names(record.repulsion), record.repulsion.values(), strict=True)),
        "settings": settings,
    }
    return record.model_copy(update=update)


def _shortened(value: JsonValue) -> JsonValue:
    if isinstance(value, list):
        return list(dict.fromkeys(last_name(str(each)) for each in value))
    return last_name(value) if isinstance(value, str) else value


def _member_without_paths(member: Member) -> Member:
    architecture = member.architecture
    config = architecture.arguments.get("config")
    if isinstance(config, dict):
        architecture = architecture.model_copy(
            update={"arguments": architecture.arguments | {"config": _plain(config)}}
        )
    names = {"requested": _network_name(member.requested), "loaded": _network_name(member.loaded)}
    return member.model_copy(update=names | {"architecture": architecture})


def _plain(config: dict[str, JsonValue]) -> JsonValue:
    """transformers notes in a config, and in each nested one, the folder that it came from."""
    return {
        key: "" if key == "_name_or_path" else _plain(value) if isinstance(value, dict) else value
        for key, value in config.items()
    }


def _network_name(name: str) -> str:
    """A repository on Hugging Face is public, and a folder of the same form is not."""
    match = _NETWORK_FOLDER.fullmatch(name)
    assert match
    prefix, place = match.groups()
    if not prefix or (_HUB_REPOSITORY.fullmatch(place) and prefix == "hf:" and not Path(place).is_dir()):
        return name
    return prefix + last_name(place)
