"""What the docs show exists, and what is declared once appears everywhere."""

import inspect
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path
from typing import get_args

import generate
import pytest
import typer
from helpers import ok, plan_of

import rlle
from rlle import settings
from rlle.cli.flags import given, with_flags
from rlle.cli.main import app
from rlle.finetuning.plan import Plan
from rlle.settings.fields import Count, Trait, setting

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
COMMANDS = typer.main.get_command(app).commands


def arguments_of(function):
    """`name` may be passed by position, `*name` takes many, and `name=` is a keyword."""
    names = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.VAR_KEYWORD:
            names += [f"{key}=" for key in get_args(each.annotation)[0].__annotations__]
        elif each.name != "self":
            names.append({each.VAR_POSITIONAL: "*{}", each.KEYWORD_ONLY: "{}="}.get(each.kind, "{}").format(each.name))
    return names


def test_the_public_names_are_those_that_the_docs_show():
    shown = {name for page in PAGES for name in re.findall(r"(?<![\w/.-])rlle\.([A-Za-z]\w+)", page.read_text())}
    assert shown - {"safetensors", "onnx"} == set(rlle.__all__)
    assert all(getattr(rlle, name).__name__ == name for name in rlle.__all__)


def test_every_flag_that_the_docs_show_exists():
    flags = {flag for command in COMMANDS.values() for each in command.params for flag in each.opts}
    commands = (line for page in PAGES for line in re.findall(r"\brlle [a-z]+ [^`|\n]*", page.read_text()))
    assert {flag for line in commands for flag in re.findall(r" (--[a-z0-9-]+)", line)} <= flags | {"--help", "--debug"}


@pytest.mark.parametrize(
    ("name", "not_settings"),
    [
        ("finetune", {"recipe", "skip_unreadable"}),
        ("attach", set()),
        ("evaluate", {"data", "ood", "skip_unreadable"}),
        ("calibrate", {"data", "skip_unreadable"}),
        ("drift", {"sources", "skip_unreadable"}),
        ("score", {"sources", "format", "output", "max_unknown", "skip_unreadable"}),
        ("select", {"sources", "format", "output", "skip_unreadable"}),
        ("review", {"sources", "skip_unreadable"}),
        ("teach", {"sources", "skip_unreadable"}),
        ("export", set()),
        ("serve", set()),
    ],
)
def test_flags_settings_and_python_arguments_are_the_same(name, not_settings):
    flags = {parameter.name for parameter in COMMANDS[name].params} - not_settings
    keywords = {each.strip("*=") for each in arguments_of(getattr(rlle, name))} - not_settings
    assert flags == keywords == generate.settings_of(name.title()).model_fields.keys()


def test_one_declaration_gives_a_flag_its_limits_its_help_and_its_traits():
    class Extended(settings.FinetuneSettings):
        warm_up: Count = setting(7, "Steps of warm-up.", "N", traits=Trait.MAY_CHANGE)

    seen, extended = [], typer.Typer(add_completion=False)
    extended.command("x")(with_flags(Extended)(lambda **options: seen.append(Extended.checked(given(options)))))
    command = typer.main.get_command(extended)
    for words in ([], ["--warm-up", "3"]):
        command(words, standalone_mode=False)
    assert [each.warm_up for each in seen] == [7, 3] and "warm_up" in Extended.names_with(Trait.MAY_CHANGE)
    (flag,) = (each for each in command.params if each.name == "warm_up")
    assert (flag.help, flag.show_default) == ("Steps of warm-up.", "7")
    with pytest.raises(rlle.InputError, match="--warm-up can't be 0"):
        command(["--warm-up", "0"], standalone_mode=False)


@pytest.mark.parametrize("mode", ["heads", "joint", "scratch"])
def test_a_plan_leaves_nothing_open(mode):
    assert not [name for name, field in Plan.model_fields.items() if type(None) in get_args(field.annotation)]
    assert None not in dict(plan_of(mode=mode)).values()


def test_an_option_that_a_function_lacks_is_an_error(task, model):
    with pytest.raises(rlle.InputError, match="Did you mean level"):
        rlle.drift(task.test, model=model, levl=0.1)


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [
        ("--resume --repulsion-weight 1 --holdout 0.2", []),
        ("--backbone-lr 1 --augment none", ["--augment, which has no effect in --mode heads.", "--backbone-lr,"]),
        ("--method rlle --repulsion-weight 1", ["--repulsion, which has no effect with --method rlle."]),
        ("--epochs 1", ["--head-steps, which has no effect with --epochs"]),
        (
            "--mode joint --epochs 1 --augment none --holdout 0.2 --val TEST",
            ["--holdout, which has no effect with --val"],
        ),
    ],
)
def test_finetune_names_the_settings_that_have_no_effect(task, flags, ignored):
    errors = ok(*task.finetune, "--head-steps", 5, *flags.replace("TEST", str(task.test)).split()).err
    assert errors.count("Ignoring") == len(ignored) and all(f"warning: Ignoring {each}" in errors for each in ignored)


@pytest.mark.slow
def test_a_type_checker_sees_the_arguments_and_the_reports():
    Path("use.py").write_text(
        """
from pathlib import Path
import rlle
rlle.finetune(data=Path("d"), heads=None, repulsion=["a", Path("b")], mean=0.5)["calibration"]["temperature"] + 1
rlle.evaluate("d", ood={"far": "f"})["ood"]["far"]["n"] + 1
rlle.Scorer("m", top_k=3).score([b"", "a.png"])[0].verdict
rlle.finetune(heads="ten")
rlle.drift("d", top_k=3)
rlle.evaluate("d")["in_distribution"]["acuracy"]
"""
    )
    cache = Path(__file__).parents[1] / ".mypy_cache" / "as-a-user"
    output = subprocess.run(
        [sys.executable, "-m", "mypy", "--cache-dir", cache, "use.py"], capture_output=True, text=True
    )
    assert [line.split(":")[1] for line in output.stdout.splitlines() if ": error:" in line] == ["7", "8", "9"]


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in rlle.__all__ if inspect.isfunction(getattr(rlle, name))),
        *("Scorer", "Heads", "GaussianHeads", "Ensemble", "Classifier"),
        *("Scorer.score", "Score.to_dict", "Ensemble.features", "Classifier.preprocess", "VectorEnsemble.predict"),
    ],
)
def test_a_public_docstring_explains_every_argument(name):
    public = attrgetter(name)(rlle)
    explained = re.findall(r"^    \*{0,2}(\w+): \S", inspect.getdoc(public).partition("Args:\n")[2], re.MULTILINE)
    assert explained == [each for each in inspect.signature(public).parameters if each != "self"]
