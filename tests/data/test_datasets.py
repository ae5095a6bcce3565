"""Each reader gets small files in its data set's real layout, from a loopback server. No real address is tried."""

import gzip
import hashlib
import io
import json
import re
import struct
import tarfile
import zipfile
from dataclasses import replace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import scipy.io
import torch
from helpers import encode, ok, run, serving
from PIL import Image
from sklearn.datasets import load_digits

from rlle.data.datasets import DATA_SETS, characters, cifar, fetching
from rlle.data.images.pixels import Decoding
from rlle.data.opening import open_source
from rlle.errors import DownloadError
from rlle.runtime.downloads import download, download_path

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 256, (2, 28, 28), dtype=np.uint8)
COLOUR = RNG.integers(0, 256, (10, 32, 32, 3), dtype=np.uint8)
FILES = [encode(Image.fromarray(image)) for image in COLOUR]


@pytest.fixture
def serve(mirror, monkeypatch):
    """Serve files by name. The expected checksums become theirs, and everything else runs as it is."""
    files = {}

    def with_our_checksum(remote, folder):
        assert remote.checksum.startswith("md5:") and len(remote.checksum) == 36
        return download(replace(remote, checksum=f"md5:{hashlib.md5(files.get(remote.name, b'')).hexdigest()}"), folder)

    def respond(request):
        name = request.path.rpartition("/")[2]
        return request.reply(files[name]) if name in files else request.reply(b"", 404)

    for module in (characters, cifar, fetching):
        monkeypatch.setattr(module, "download", with_our_checksum)
    with serving(respond) as server:
        mirror(server.url)
        yield files.update


def place_hub_file(repository, name, content):
    path = download_path(repository.replace("/", "--"), name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def idx(array):
    array = np.asarray(array, np.uint8)
    return gzip.compress(bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes())


def tar_of(members, mode="w"):
    def write(buffer):
        with tarfile.open(fileobj=buffer, mode=mode) as archive:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))

    return written(write)


def zip_of(members):
    def write(buffer):
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return written(write)


def parquet_of(image_column, files, label_column, labels, names, **others):
    columns = {image_column: [{"bytes": file, "path": None} for file in files], **others, label_column: labels}
    metadata = {"huggingface": json.dumps({"info": {"features": {label_column: {"names": names}}}})}
    return written(lambda buffer: pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), buffer))


def check(source, images, labels):
    items = list(open_source(source))
    assert [item.label for item in items] == labels
    assert len({item.path for item in items}) == len(items)
    expected = images if images.ndim == 4 else images[..., None].repeat(3, axis=3)
    np.testing.assert_array_equal([item.open(Decoding()) for item in items], expected)


MNIST_FILES = {"t10k-images-idx3-ubyte.gz": idx(GREY), "t10k-labels-idx1-ubyte.gz": idx([7, 1])}


def test_digits_splits_do_not_overlap():
    train, test = list(open_source("digits", "train")), list(open_source("digits:test", "train"))
    assert (len(train), len(test), len({item.path for item in train + test})) == (1438, 359, 1797)
    np.testing.assert_allclose(
        np.asarray(test[0].open(Decoding()))[..., 0], load_digits().images[4] * 255 / 16, atol=0.5
    )


@pytest.mark.parametrize(
    ("name", "labels"), [("mnist", ["7", "1"]), ("kmnist", ["7", "1"]), ("fashion-mnist", ["Sneaker", "Trouser"])]
)
def test_idx_files(serve, name, labels):
    serve(MNIST_FILES)
    check(f"{name}:test", GREY, labels)


def test_kmnist_falls_back_to_its_copy_with_the_same_labels(serve):
    content = parquet_of("image", [encode(Image.fromarray(image)) for image in GREY], "label", [1, 0], ["o", "ki"])
    place_hub_file("tanganke/kmnist", "kmnist/test-00000-of-00001.parquet", content)
    check("kmnist:test", GREY, ["1", "0"])


def test_emnist_is_turned_upright(serve):
    stem = "gzip/emnist-letters-test"
    members = {
        f"{stem}-images-idx3-ubyte.gz": idx(GREY.transpose(0, 2, 1)),
        f"{stem}-labels-idx1-ubyte.gz": idx([1, 26]),
    }
    serve({"gzip.zip": zip_of(members)})
    check("emnist-letters:test", GREY, ["a", "z"])


def test_omniglot_becomes_white_on_black(serve):
    paper = encode(Image.new("1", (105, 105), 1))
    serve({"images_evaluation.zip": zip_of({"images_evaluation/Angelic/character01/0965_01.png": paper})})
    check("omniglot:test", np.zeros((1, 28, 28)), [None])


def test_dirty_mnist_repeats_each_ambiguous_image_for_its_labels(serve):
    labels = torch.arange(20).reshape(2, 10) // 3
    samples = torch.tensor(GREY[:, None] / 255, dtype=torch.float32)
    serve(MNIST_FILES)
    serve(
        {
            f"amnist_{name}.pt": written(lambda b, t=t: torch.save(t, b))
            for name, t in (("samples", samples), ("labels", labels))
        }
    )
    check("ambiguous-mnist:train", GREY[[0] * 10], list("0001112223"))
    check("dirty-mnist:test", GREY[[0, 1] + [1] * 10], list("71" + "3344455566"))


def test_cifar_and_its_corrupted_test_sets(serve):
    names = ["apple", "baby", "cra"]  # As the copy on Hugging Face spells crab.
    content = parquet_of("img", FILES[:2], "fine_label", [2, 0], names, coarse_label=[5, 5])
    place_hub_file("uoft-cs/cifar100", "cifar100/test-00000-of-00001.parquet", content)
    place_hub_file(
        "uoft-cs/cifar10",
        "plain_text/train-00000-of-00001.parquet",
        parquet_of("img", FILES[:1], "label", [1], ["airplane", "automobile"]),
    )
    check("cifar100:test", COLOUR[:2], ["crab", "apple"])
    check("cifar10:train", COLOUR[:1], ["automobile"])
    for classes, labels in ((10, ["bird", "airplane"]), (100, ["crab", "apple"])):
        arrays = {"fog": COLOUR, "labels": np.array([2, 0] * 5, np.uint8)}
        members = {f"CIFAR-{classes}-C/{key}.npy": written(lambda b, a=a: np.save(b, a)) for key, a in arrays.items()}
        serve({f"CIFAR-{classes}-C.tar": tar_of(members)})
        check(f"cifar{classes}-c:fog-3", COLOUR[4:6], labels)


def test_svhn_calls_its_tenth_class_zero(serve):
    content = {"X": COLOUR[:2].transpose(1, 2, 3, 0), "y": np.array([[10], [3]], np.uint8)}
    serve({"test_32x32.mat": written(lambda buffer: scipy.io.savemat(buffer, content))})
    check("svhn:test", COLOUR[:2], ["0", "3"])


@pytest.mark.parametrize(
    ("source", "file", "wanted", "others", "label"),
    [
        ("dtd", "dtd-r1.0.1.tar.gz", "dtd/images/banded/banded_0002.jpg", {"dtd/labels/test1.txt": b""}, "banded"),
        ("places365", "val_256.tar", "val_256/Places365_val_00000001.jpg", {}, None),
        ("imagenet-o", "imagenet-o.tar", "imagenet-o/n01443537/a.JPEG", {"imagenet-o/README.txt": b""}, None),
        ("country211:val", "country211.tgz", "country211/valid/AD/1.jpg", {"country211/test/AD/2.jpg": b""}, "AD"),
        (
            "food101:test",
            "food-101.tar.gz",
            "food-101/images/pho/1.jpg",
            {"food-101/images/pho/2.jpg": b"", "food-101/meta/test.txt": b"pho/1\n"},
            "pho",
        ),
        ("tiny-imagenet:train", "tiny-imagenet-200.zip", "tiny-imagenet-200/train/n01/images/n01_0.JPEG", {}, "n01"),
        (
            "tiny-imagenet:test",
            "tiny-imagenet-200.zip",
            "tiny-imagenet-200/val/images/val_0.JPEG",
            {"tiny-imagenet-200/val/val_annotations.txt": b"val_0.JPEG\tn02\t0\t32\t44\t62\n"},
            "n02",
        ),
    ],
)
def test_archives_of_photographs(serve, source, file, wanted, others, label):
    members = {wanted: FILES[0], **others}
    serve(
        {file: zip_of(members) if file.endswith(".zip") else tar_of(members, "w" if file.endswith(".tar") else "w:gz")}
    )
    check(source, COLOUR[:1], [label])


def test_stanford_cars_has_two_shards(empty_cache):
    for shard in range(2):
        content = parquet_of("image", [FILES[shard]], "label", [shard], ["Acura", "Audi"])
        repository = "tanganke/stanford_cars@9abf6cf7d6dfa7b95152a0d6e791ea9435b47a40"
        place_hub_file(repository, f"data/test-0000{shard}-of-00002.parquet", content)
    check("stanford-cars:test", COLOUR[:2], ["Acura", "Audi"])


def test_imagenet_21k_leaves_out_the_classes_of_imagenet_1k(empty_cache):
    members = {}
    for number, name in enumerate(["n01440764", "n00005787"]):
        members |= {f"{number}.jpg": FILES[number], f"{number}.json": json.dumps({"class_name": name}).encode()}
    place_hub_file("timm/imagenet-w21-wds", "imagenet_w21-train-0000.tar", tar_of(members))
    check("imagenet-21k", COLOUR[1:2], ["n00005787"])


def test_textures_is_dtd_where_it_can_be_had(serve, task):
    serve({"dtd-r1.0.1.tar.gz": tar_of({f"dtd/images/a/{n}.jpg": file for n, file in enumerate(FILES)}, "w:gz")})
    result = ok(*task.finetune, "--repulsion", "textures", "--head-steps", 5)
    assert result.json["model"]["training"]["repulsion"]["dtd"] == 10


@pytest.mark.parametrize("name", sorted(DATA_SETS.keys() - {"digits"}))
def test_without_a_network_the_error_says_which_file_goes_where(name, empty_cache, monkeypatch):
    monkeypatch.setenv("RLLE_DOWNLOAD", "none")
    with pytest.raises(DownloadError, match=f"Get http.* save it as {empty_cache}/downloads/"):
        list(open_source(f"{name}:{DATA_SETS[name].parts[0]}"))


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "stanford-cars"])
def test_a_data_set_on_hugging_face_is_asked_for_at_a_commit(name, model, empty_cache, monkeypatch):
    monkeypatch.setenv("RLLE_DOWNLOAD", "none")
    assert re.search("/resolve/[0-9a-f]{40}/", run("score", name, "--model", model, expect=4).err)
