import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import COMMAND, ok, run
from PIL import Image

import rlle
from rlle.data.opening import open_source
from rlle.inference import cache_keys, features
from rlle.inference.extractor import Extractor
from rlle.runtime import versions
from rlle.runtime.device import choose_compute
from rlle.settings import RuntimeSettings


@pytest.fixture
def passes(monkeypatch):
    """The size of each batch that reaches a backbone."""
    sizes, launch = [], Extractor._launch
    monkeypatch.setattr(
        Extractor, "_launch", lambda self, batch, padded: sizes.append(len(batch.pixels)) or launch(self, batch, padded)
    )
    return sizes


def extract(classifier, source, **runtime):
    return (
        Extractor(classifier, choose_compute(RuntimeSettings(**runtime))).extract(list(open_source(source)), "").values
    )


def plain_features(classifier, folder):
    inputs = [classifier.preprocess(Image.open(path)) for path in sorted(folder.glob("*/*.png"))]
    with torch.no_grad():
        return classifier.features(torch.stack(inputs))


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        ("cpu", "fp32", 1e-5),
        ("cpu", "bf16", 0.05),
        ("cpu", "fp16", 0.01),
        pytest.param("cuda", "fp32", 0.01, marks=pytest.mark.cuda),
        pytest.param("cuda", "bf16", 0.05, marks=pytest.mark.cuda),
        pytest.param("cuda", "fp16", 0.01, marks=pytest.mark.cuda),
    ],
)
def test_the_fast_path_gives_the_plain_modules_features(task, model, empty_cache, device, precision, tolerance):
    classifier = rlle.load(model)
    fast, plain = (
        extract(classifier, task.test, device=device, precision=precision),
        plain_features(classifier, task.test),
    )
    assert (fast - plain).norm() < tolerance * plain.norm()
    assert precision == "fp32" or (fast - plain).norm() > 1e-5 * plain.norm()


def test_the_cache_goes_by_content_weights_preprocessing_and_precision(task, model, empty_cache, passes):
    classifier = rlle.load(model)

    def computed(source=task.test, **runtime):
        passes.clear()
        extract(classifier, source, **runtime)
        return sum(passes)

    assert (computed(), computed()) == (36, 0)
    shutil.copytree(task.test, "renamed")
    shutil.copy(task.strange / "000.png", "renamed/red/000.png")
    assert computed("renamed") == 1
    assert computed(precision="bf16") == 36
    classifier.preprocessing = classifier.preprocessing.at_size(40)
    assert computed() == 36
    classifier.backbone.bn1.running_mean[0] += 1e-3
    assert computed() == 36


def test_new_settings_need_no_backbone_pass(task, empty_cache, passes):
    ok(*task.finetune)
    passes.clear()
    ok(*task.finetune, "--seed", 5, "--heads", 4, "--head-lr", 0.01)
    assert passes == []


def test_features_do_not_depend_on_what_was_cached(task, model, empty_cache, four_threads):
    classifier = rlle.load(model)
    cold = extract(classifier, task.test)
    shutil.rmtree(empty_cache)
    extract(classifier, task.test / "green" / "003.png")
    assert torch.equal(extract(classifier, task.test), cold)


@pytest.mark.parametrize("damage", [lambda data: data[:50], lambda data: data[:2000] + b"1234" + data[2004:]])
def test_a_damaged_entry_is_computed_again(task, model, empty_cache, passes, damage):
    classifier = rlle.load(model)
    expected = extract(classifier, task.test)
    (shard,) = empty_cache.rglob("*.safetensors")
    shard.write_bytes(damage(shard.read_bytes()))
    for _ in range(2):
        assert torch.equal(extract(classifier, task.test), expected)
    assert sum(passes) == 2 * 36


def test_an_interrupted_pass_keeps_what_it_had(task, empty_cache, passes, monkeypatch, no_order_trial):
    counting = Extractor._launch

    def interrupted(*arguments):
        if len(passes) == 5:
            raise KeyboardInterrupt
        return counting(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Extractor, "_launch", interrupted)
        run(*task.finetune, "--batch-size", 8, expect=130)
    assert "Training images: 140 images" in ok(*task.finetune, "--batch-size", 8).err


def test_cached_features_do_not_outlive_their_code_or_their_batch_size(task, model, empty_cache, monkeypatch, tmp_path):
    def is_cached(*flags):
        return "cached features" in ok("select", task.strange, "-n", 1, "--model", model, *flags).err

    package = shutil.copytree(versions._PACKAGE, tmp_path / "rlle", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(versions, "_PACKAGE", package)
    monkeypatch.setattr(cache_keys, "code_digest", versions.code_digest.__wrapped__)
    assert [is_cached(), is_cached(), is_cached("--batch-size", 3)] == [False, True, False]
    assert all(list(package.glob(pattern)) for pattern in cache_keys.PIPELINE)
    for name, outlives in (("cli/main.py", True), ("data/images/preprocessing.py", False)):
        (package / name).write_text("# Changed.")
        assert is_cached() == outlives


def test_an_unwritable_cache_is_only_a_warning(task, monkeypatch, no_order_trial):
    Path("file").touch()
    monkeypatch.setenv("RLLE_CACHE", "file/cache")
    assert ok(*task.finetune).err.count("Features are not cached") == 1


@pytest.mark.slow
def test_two_runs_share_a_cache_and_the_same_seed_gives_the_same_file(task, empty_cache):
    command = [*COMMAND, *map(str, task.finetune), "--device", "cpu"]
    processes = [subprocess.Popen([*command, "-o", name], stdout=subprocess.DEVNULL) for name in "ab"]
    assert [process.wait() for process in processes] == [0, 0]
    assert Path("a").read_bytes() == Path("b").read_bytes()


def test_large_tables_are_mapped_and_give_the_same_model(task, monkeypatch):
    ok(*task.finetune, "-o", "memory")
    mapped, memmap = [], np.memmap
    monkeypatch.setattr(features, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(np, "memmap", lambda *given, shape: mapped.append(shape[0]) or memmap(*given, shape=shape))
    ok(*task.finetune, "-o", "mapped")
    assert {180, 144, 180 + 60} <= set(mapped)
    assert Path("mapped").read_bytes() == Path("memory").read_bytes()
