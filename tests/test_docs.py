import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from helpers import TINY, run

from rlle.cli.main import app
from rlle.core.baselines import BASELINES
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


def test_the_ci_job_passes_and_fails_on_strange_images(task):
    shutil.copytree(task.train.parent, "photos")
    shutil.copytree(task.test, "photos/latest")
    (script,) = blocks("monitoring.md", "sh")
    small = f"--backbone {TINY} --weights photos/tiny.safetensors --image-size 32 --head-steps 300 --head-lr 0.01"
    _, *commands = map(shlex.split, script.replace("--backbone resnet18", small).replace("\\\n", "").splitlines())
    assert [run(*words[1:]).code for words in commands] == [0, 0, 0, 0]
    shutil.copytree(task.strange, "photos/latest/strange")
    shutil.copytree(task.repulsion, "photos/latest/stranger")
    assert [run(*words[1:]).code for words in commands[2:]] == [1, 1]


@pytest.mark.parametrize("page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere_and_flags_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"^ *rlle (\w+)(.*)", text, re.MULTILINE):
        flags = {"--help", *(flag for parameter in commands[name].params for flag in parameter.opts)}
        assert set(re.findall(r" (--?[a-z][a-z-]*)", rest.partition("|")[0])) <= flags


def test_every_baseline_is_documented_and_in_the_help():
    (option,) = [each for each in typer.main.get_command(app).commands["evaluate"].params if each.name == "baselines"]
    assert all(name in option.help and f"`{name}`" in (DOCS / "evaluation.md").read_text() for name in BASELINES)
