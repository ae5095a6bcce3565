from pathlib import Path

import pytest
from helpers import SIDE, TINY, ok, run

from rlle.finetuning.recipes import merge_settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_gives_the_same_file_as_flags(task, encoding):
    lines = [
        "# Für die Farben",
        f"backbone: {TINY}",
        f"weights: {task.weights}",
        f"image-size: {SIDE}",
        f"data: {task.train}",
        f"repulsion: {task.repulsion}",
        "head_steps:\N{NO-BREAK SPACE}150",
        "head-lr: 2e-3",
        "epochs:",
    ]
    Path("r.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    ok("finetune", "--recipe", "r.yaml", "-o", "a")
    ok(*task.finetune, "--head-lr", 0.002, "-o", "b")
    assert Path("a").read_bytes() == Path("b").read_bytes()


def test_flags_beat_the_recipe_which_beats_the_defaults(task):
    Path("r.yaml").write_text("heads: 3\nseed: 7\nrepulsion: [noise]\nrepulsion_weight: 1\nunlabelled: yes\n")
    flags = ["--seed", 0, "--repulsion-weight", 0]
    settings = ok(*task.finetune, "--recipe", "r.yaml", *flags).json["model"]["training"]["settings"]
    expected = {"heads": 3, "seed": 0, "repulsion": ["repulsion"], "repulsion_weight": 0, "unlabelled": True}
    assert settings == settings | expected | {"head_lr": 1e-3}


def test_naming_a_model_overrules_the_recipes_backbone_and_names_stay_text():
    Path("r.yaml").write_text("backbone: resnet18\nimage_size: 64\ndata: no\nval: 007\n")
    settings = merge_settings("r.yaml", {"model": "m"})
    assert (settings.backbone, settings.image_size, settings.data, settings.val) == (None, None, ("no",), "007")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nepoch: 3", "line 2: 'epoch' is not a setting. Did you mean epochs?"),
        ("epoch:", "'epoch' is not a setting"),
        ("heads: many", "line 1: heads can't be 'many'"),
        ("head_lr: 0,001", "head_lr can't be '0,001'"),
        ("seed: 1\nseed: 2", "set twice"),
        ("training:\n  epochs: 3", "don't nest"),
        ("a: [1", "not valid YAML"),
        ("- 1", "holds no settings"),
        ("#" * (2 << 20), "over 1 MiB"),
        ("val: !!python/object/apply:os.getcwd []", "val can't be"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_recipe_is_refused_with_the_line(text, message):
    Path("r.yaml").write_text(text)
    assert message in run("finetune", "--recipe", "r.yaml").error


def test_keys_and_choices_may_be_in_any_case_and_paths_keep_theirs():
    Path("r.yaml").write_text("Mode: HEADS\nmethod: FS-RLLE\nframing: Squash\nprecision: FP32\ndata: HEADS\n")
    expected = {"mode": "heads", "method": "fs-rlle", "framing": "squash", "precision": "fp32", "data": ("HEADS",)}
    assert merge_settings("r.yaml", {}).model_dump(include=set(expected)) == expected
