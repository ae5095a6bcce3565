"""32 x 32 photographs: CIFAR, its corrupted test sets, and SVHN."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rlle.data.corruptions import CORRUPTIONS, SEVERITIES
from rlle.data.datasets.fetching import archive_members
from rlle.data.items import Item
from rlle.data.sources.parse.arrays import array_items, map_member
from rlle.data.sources.parse.parquet import class_names
from rlle.data.sources.resolve.parquet import parquet_items
from rlle.runtime.downloads import RemoteFile, download
from rlle.runtime.hub import hub_file

CORRUPTED_PARTS = tuple(f"{corruption}-{severity}" for corruption in CORRUPTIONS for severity in SEVERITIES)

CORRUPTED = {
    10: RemoteFile("https://zenodo.org/record/2535967/files/CIFAR-10-C.tar", "md5:56bf5dcef84df0e2308c6dcbcbbd8499"),
    100: RemoteFile("https://zenodo.org/record/3555552/files/CIFAR-100-C.tar", "md5:11f0ed0f1191edbf9fa23466ae6021d3"),
}
_COMMITS = {10: "0b2714987fa478483af9968de7c934580d0bb9a2", 100: "aadb3af77e9048adbea6b47c21a81e47dd092ae5"}
_MISSPELT = {"cra": "crab"}  # In the copy on Hugging Face.
_CIFAR_10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def cifar(classes: int, split: str) -> Iterator[Item]:
    items = parquet_items(str(_cifar_file(classes, split)), shown=f"cifar{classes}:{split}")
    return (replace(item, label=_MISSPELT[item.label]) if item.label in _MISSPELT else item for item in items)


def corrupted_cifar(classes: int, part: str) -> Iterator[Item]:
    """`part` is a corruption and a severity, such as `fog-3`. Each file holds the five severities in turn."""
    corruption, _, severity = part.partition("-")
    members = archive_members(CORRUPTED[classes], f"cifar{classes}-c")
    images, labels = (map_member(members[f"CIFAR-{classes}-C/{name}.npy"]) for name in (corruption, "labels"))
    count = len(images) // len(SEVERITIES)
    rows = slice((int(severity) - 1) * count, int(severity) * count)
    names = _CIFAR_10 if classes == 10 else _cifar_100_names()
    return array_items(f"cifar{classes}-c:{part}#", images[rows], [names[label] for label in labels[rows]])


def svhn(split: str) -> Iterator[Item]:
    from scipy.io import loadmat
    from torchvision.datasets import SVHN

    url, _, md5 = SVHN.split_list[split]
    content = loadmat(download(RemoteFile(url, f"md5:{md5}"), "svhn"))
    # The images are the last axis, and the digit 0 has the label 10.
    return array_items(f"svhn:{split}#", content["X"].transpose(3, 0, 1, 2), list(map(str, content["y"].ravel() % 10)))


def _cifar_file(classes: int, split: str) -> Path:
    # The authors' copy on Hugging Face needs no unpickling, unlike their archive.
    folder = "plain_text" if classes == 10 else "cifar100"
    name = f"{folder}/{split}-00000-of-00001.parquet"
    return hub_file(f"uoft-cs/cifar{classes}", (name,), kind="dataset", pinned=_COMMITS[classes])


def _cifar_100_names() -> tuple[str, ...]:
    from pyarrow.parquet import read_schema

    return tuple(_MISSPELT.get(n, n) for n in class_names(read_schema(_cifar_file(100, "test")), "fine_label"))
