import re
import shutil
from pathlib import Path

import pytest
from helpers import TINY

from rlle.data.datasets import DATA_SETS
from rlle.workflows.recipes import read_recipe

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_python_examples_run(task, capsys):
    shutil.copytree(task.train.parent, "photos")
    shutil.copytree(task.strange, "other")
    commands, own_loop = blocks("python.md", "python")
    small = f'backbone="{TINY}", weights="photos/tiny.safetensors", image_size=32, head_steps=300, head_lr=0.01'
    exec(commands.replace('backbone="resnet18"', small))
    auroc, *unknown = capsys.readouterr().out.splitlines()
    assert float(auroc) > 0.9 and len(unknown) > 10
    names = {}
    exec(own_loop, names)
    assert names["epistemic"].shape == (8,)


def test_the_example_recipe_is_valid():
    Path("r.yaml").write_text(*blocks("finetuning.md", "yaml"))
    assert read_recipe(Path("r.yaml"))["repulsion"] == ["dtd", "patches"]


@pytest.mark.parametrize("name", DATA_SETS)
def test_every_data_set_is_documented(name):
    assert f"`{name}`" in (DOCS / "inputs.md").read_text()
