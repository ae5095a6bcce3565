import re
import shlex
import shutil
from pathlib import Path

import generate
import pytest
import typer
import yaml
from helpers import TINY, ok, run, saved_backbone

import rlle
from rlle.cli.main import app
from rlle.core.baselines import BASELINES
from rlle.data.datasets import DATA_SETS
from rlle.finetuning.recipes import read_recipe

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_python_examples_run(task, capsys):
    shutil.copytree(task.train.parent, "photos")
    shutil.copytree(task.strange, "other")
    commands, loaded, own_loop, vectors = blocks("python.md", "python")
    small = f'backbone="{TINY}", weights="photos/tiny.safetensors", image_size=32, head_steps=300, head_lr=0.01'
    exec(commands.replace("finetune(", f"finetune({small}, "))
    auroc, *unknown = capsys.readouterr().out.splitlines()
    assert float(auroc) > 0.9 and len(unknown) > 10
    names = {}
    shutil.copy(task.test / "red" / "000.png", "photo.png")
    exec(loaded, names)
    assert [row.label for row in names["rows"]] == ["red"] * 4
    exec(own_loop, names)
    assert names["epistemic"].shape == (8,)
    exec(vectors, names)
    assert names["epistemic"][1] > 100 * names["epistemic"][0]


def test_the_example_recipe_is_valid():
    Path("r.yaml").write_text(*blocks("finetuning.md", "yaml"))
    assert read_recipe(Path("r.yaml"))["repulsion"] == ["dtd", "patches"]


@pytest.mark.parametrize("name", DATA_SETS)
def test_every_data_set_is_documented(name):
    assert f"`{name}`" in (DOCS / "inputs.md").read_text()


def test_the_ci_job_passes_and_fails_on_strange_images(task):
    shutil.copytree(task.train.parent, "photos")
    shutil.copytree(task.test, "photos/latest")
    (script,) = blocks("ci.md", "sh")
    small = f"--backbone {TINY} --weights photos/tiny.safetensors --image-size 32 --head-steps 300 --head-lr 0.01"
    _, *commands = map(shlex.split, script.replace("--backbone dinov2-small", small).replace("\\\n", "").splitlines())
    assert [run(*words[1:]).code for words in commands] == [0, 0, 0, 0]
    shutil.copytree(task.strange, "photos/latest/strange")
    shutil.copytree(task.repulsion, "photos/latest/stranger")
    assert [run(*words[1:]).code for words in commands[2:]] == [1, 1]


@pytest.mark.parametrize(
    "page", [*sorted(DOCS.parent.glob("*.md")), *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere_and_flags_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"^(?:    |\$ )rlle (\w+)(.*)", text, re.MULTILINE):
        flags = {"--help", *(flag for parameter in commands[name].params for flag in parameter.opts)}
        assert set(re.findall(r" (--?[a-z][a-z\d-]*)", rest.partition("|")[0])) <= flags


def test_the_index_links_to_every_page():
    linked = set(re.findall(r"\]\((\w+\.md)", (DOCS / "index.md").read_text()))
    assert linked == {page.name for page in DOCS.glob("*.md")} - {"index.md"}


def test_the_citation_names_this_version_and_the_paper_that_the_readme_cites():
    citation = yaml.safe_load((DOCS.parent / "CITATION.cff").read_text(encoding="utf-8"))
    readme = " ".join((DOCS.parent / "README.md").read_text(encoding="utf-8").split())
    paper = citation["preferred-citation"]
    assert citation["version"] == rlle.__version__
    assert f"[*{paper['title']}*]({paper['url']})" in readme
    assert all(author["family-names"] in readme for author in paper["authors"])


def test_every_baseline_is_documented_and_in_the_help():
    (option,) = [each for each in typer.main.get_command(app).commands["evaluate"].params if each.name == "baselines"]
    assert all(name in option.help and f"`{name}`" in (DOCS / "evaluation.md").read_text() for name in BASELINES)


@pytest.mark.parametrize("path", generate.FILES, ids=lambda path: path.name)
def test_the_generated_files_are_current(path):
    assert path.read_text() == generate.FILES[path](), "Run `make generated`."


def documented_commands():
    """Yield each indented command once. The examples of `--help` are in cli.md, and test_demo.py runs the demo."""
    pages = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"), key=lambda page: (page.stem == "cli", page))]
    seen = {"demo -o rlle-demo"}
    for page in pages:
        for line in re.findall(r"^    (?:torchrun .* -m )?rlle ([^|\n]*[^|\s])", page.read_text(), re.MULTILINE):
            if line not in seen:
                seen.add(line)
                slow = page.stem == "cli" or line.startswith("export") or "openvino" in line or "int8" in line
                yield pytest.param(line, marks=[pytest.mark.slow] if slow else [], id=f"{page.stem}: {line[:40]}")


@pytest.mark.parametrize("line", list(documented_commands()))
def test_every_command_in_the_docs_runs(line, task, model, monkeypatch):
    """As typed, but for a tiny backbone and few steps. Experiments are resolved only: test_run.py runs them."""
    folders = {
        "photos/train": task.train,
        "parts": task.train,
        "good": task.train / "red",
        "unlabelled": task.repulsion,
    }
    folders |= dict.fromkeys(("photos/test", "photos/pool", "from-the-field", "todays-images"), task.test)
    folders |= dict.fromkeys(("other-things", "other-classes", "other-photos", "anything", "inbox"), task.strange)
    Path("photos").mkdir()
    for name, target in folders.items():
        Path(name).symlink_to(target)
    shutil.copy(model, "rlle.safetensors")
    for name in ("best.pt", "best.ckpt"):
        shutil.copy(task.weights, name)
    Path("classes.txt").write_text("blue\ngreen\nred\n")
    Path("labels.csv").write_text("path,label\ninbox/000.png,unknown\nfrom-the-field/red/000.png,red\n")
    words = shlex.split(line)
    if "scratch" in words:
        words += ["--backbone", "mlp", "--head-steps", 20]
    elif "int8" in words:  # The usual tiny backbone is no transformer.
        transformer = [*saved_backbone(Path(), "test_vit"), "--head-steps", 20]
        if words[0] == "finetune":
            words += transformer
        else:
            ok("finetune", *transformer, "--data", task.train)
    elif words[0] in ("finetune", "attach"):
        words += task.backbone + (["--head-steps", 20] if words[0] == "finetune" else [])
    elif words[0] == "serve":  # It loads the model and returns. test_serve.py sends the page's requests.
        monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
        words += ["--host", "127.0.0.1", "--port", 0]
    elif words[0] == "run" and len(words) > 1:
        words.append("--show")
    run(*words, expect=0)
