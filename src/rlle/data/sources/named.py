"""Data sets that have a name."""

import shutil
import tarfile
from collections.abc import Callable, Iterator

import numpy as np

from rlle.data.items import ArrayItem, Item
from rlle.data.sources.base import Split
from rlle.data.sources.folders import folder_items
from rlle.runtime.downloads import RemoteFile, download
from rlle.runtime.files import cache_folder, temporary_name

DTD = RemoteFile(
    "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz", "md5:fff73e5086ae6bdbea199a49dfb8a4c1"
)


def digits(split: Split | None) -> Iterator[Item]:
    """List scikit-learn's 8 x 8 digits. Every fifth one is a test image."""
    from sklearn.datasets import load_digits

    bundle = load_digits()
    pictures = (bundle.images * (255 / 16)).round().astype(np.uint8)
    for row, (picture, digit) in enumerate(zip(pictures, bundle.target, strict=True)):
        if split in (None, "test" if row % 5 == 4 else "train"):
            yield ArrayItem(f"digits#{row}", str(digit), picture)


def dtd(split: Split | None) -> Iterator[Item]:
    folder = cache_folder() / "datasets" / "dtd"
    if not folder.is_dir():
        archive, partial = download(DTD, "dtd"), temporary_name(folder)
        try:
            with tarfile.open(archive) as tar:
                tar.extractall(partial, filter="data")
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder_items(str(folder / "dtd" / "images"))


DATA_SETS: dict[str, Callable[[Split | None], Iterator[Item]]] = {"digits": digits, "dtd": dtd}
