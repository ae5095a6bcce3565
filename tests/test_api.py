"""What was released stays, and what is declared once appears everywhere."""

import inspect
import json
import logging
import re
import subprocess
import sys
import tomllib
from operator import attrgetter
from pathlib import Path
from typing import get_args

import generate
import pytest
import torch
import typer
from helpers import ok, plan_of, tensors_of

import rlle
from rlle import settings
from rlle.cli.flags import given, with_flags
from rlle.cli.main import app
from rlle.finetuning.plan import Plan
from rlle.settings.fields import Count, Trait, setting

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "api-0.2.0.json").read_text())
COMMANDS = typer.main.get_command(app).commands


def arguments_of(function):
    """As in the fixture: `name` may be passed by position, `*name` takes many, and `name=` is a keyword."""
    names = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.VAR_KEYWORD:
            names += [f"{key}=" for key in get_args(each.annotation)[0].__annotations__]
        elif each.name != "self":
            names.append({each.VAR_POSITIONAL: "*{}", each.KEYWORD_ONLY: "{}="}.get(each.kind, "{}").format(each.name))
    return names


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_remains(command):
    assert set(RELEASED["flags"][command].split()) <= {flag for each in COMMANDS[command].params for flag in each.opts}


@pytest.mark.parametrize("name", RELEASED["python"])
def test_every_released_name_remains_with_its_arguments(name):
    public, _, member = name.partition(".")
    assert public in rlle.__all__
    found = getattr(getattr(rlle, public), member) if member else getattr(rlle, public)
    if released := RELEASED["python"][name].split():
        current, positional = arguments_of(found), [each for each in released if not each.endswith("=")]
        assert set(released) <= set(current) and current[: len(positional)] == positional


def test_the_public_names_are_the_released_ones_and_a_few_more():
    added = {"Scorer", "review", "serve", "teach"}
    assert set(rlle.__all__) == {name.partition(".")[0] for name in RELEASED["python"]} | added
    assert all(getattr(rlle, name).__name__ == name for name in rlle.__all__)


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


def test_the_same_settings_as_in_0_2_may_change_on_resume():
    free = "resume output report workers device novelty compile model weights classes data val repulsion unknown"
    assert settings.FinetuneSettings.names_with(Trait.MAY_CHANGE) == set(free.split())


@pytest.mark.parametrize("mode", ["heads", "joint", "scratch"])
def test_a_plan_leaves_nothing_open(mode):
    assert not [name for name, field in Plan.model_fields.items() if type(None) in get_args(field.annotation)]
    assert None not in dict(plan_of(mode=mode)).values()


def test_an_option_that_a_function_ignores_warns_and_a_mistyped_one_raises(task, model, caplog):
    with caplog.at_level(logging.WARNING, "rlle"):
        plain = rlle.drift(task.test, model=model, top_k=None)
        assert not caplog.messages
        assert rlle.drift(task.test, model=model, top_k=3, coverage=0.5) == plain
        rlle.evaluate(task.test, model=model, top_k=3)
        assert len(rlle.Scorer(model, shard="0/2").score(task.strange.iterdir())) == 20
    assert [message.split()[1] for message in caplog.messages] == ["coverage,", "top_k,", "top_k,", "shard,"]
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


@pytest.mark.parametrize("mode", ["heads", "joint", "scratch"])
def test_a_seed_gives_the_model_that_it_gave_in_0_2(task, mode):
    """Processors round differently, so this allows far more than rounding and far less than another seed."""
    released = json.loads((FIXTURES / "seeds-0.2.0.json").read_text())[mode]
    flags = [*released["flags"].split(), "--holdout", 0.15, "--repulsion-weight", "1/N"]  # Its defaults.
    flags += ["--exposure-weight", 0, "--augment", "crop"] if mode == "joint" else []
    ok("finetune", "--data", task.train, *flags, *(task.backbone if mode != "scratch" else ()))
    assert rlle.info()["training"]["fingerprint"] == released["fingerprint"]
    tensors = tensors_of("rlle.safetensors")
    for name, values in released["tensors"].items():
        torch.testing.assert_close(tensors[name].flatten()[: len(values)], torch.tensor(values), atol=1e-3, rtol=0)


def test_the_oldest_onnxscript_that_the_extras_allow_has_what_torch_imports():
    """torch does not declare it. For a torch that is missing here, look up the first onnxscript with that module."""
    first_with = {"torch_2_9": (0, 5), "torch_2_11": (0, 6)}
    imports = (Path(torch.__file__).parent / "onnx/_internal/_lazy_import.py").read_text()
    (module,) = set(re.findall(r"_framework_apis\.(\w+)", imports))
    project = tomllib.loads((FIXTURES.parents[1] / "pyproject.toml").read_text())["project"]
    for extra in ("onnx", "openvino"):
        (bound,) = re.findall(r"onnxscript>=([\d.]+)", str(project["optional-dependencies"][extra]))
        assert tuple(map(int, bound.split("."))) >= first_with[module]


@pytest.mark.slow
def test_a_type_checker_sees_the_arguments_and_the_reports():
    Path("use.py").write_text(
        """
from pathlib import Path
import rlle
rlle.finetune(data=Path("d"), heads=None, repulsion=["a", Path("b")], mean=0.5)["calibration"]["temperature"] + 1
rlle.evaluate("d", ood={"far": "f"})["ood"]["far"]["scores"]["novelty"]["auroc"] + 1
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
