"""The commands that run whole experiments."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

import rlle
from rlle.cli.flags import given, option, switch, with_flags
from rlle.cli.terminal import passing_progress, say, show
from rlle.reports.formats import table_writer, terminal_layout
from rlle.reports.summaries.evaluation import evaluation_summary
from rlle.reports.summaries.models import finetune_summary
from rlle.reports.summaries.recipes import recipe_list
from rlle.reports.summaries.teaching import teach_summary
from rlle.runtime.ranks import require_single_process
from rlle.settings import RuntimeSettings

_PRESET = "full is the published protocol. On two cores, cpu takes up to about an hour, and reduced takes minutes."
_SET = "Change a setting or a source, such as seeds=2 or data.test=FOLDER. Repeatable."
_RESULTS = "rlle-runs/RECIPE[-PRESET]"


@with_flags(RuntimeSettings)
def run(
    recipe: Annotated[
        str | None, typer.Argument(metavar="RECIPE", help="A name or a YAML file. Without one, lists the recipes.")
    ] = None,
    preset: Annotated[str, typer.Option(metavar="NAME", help=_PRESET)] = "full",
    data: Annotated[
        str | None,
        option("--data", help="Local copies of the data sets, to use in place of downloads.", metavar="FOLDER"),
    ] = None,
    overrides: Annotated[list[str] | None, option("--set", help=_SET, metavar="KEY=VALUE")] = None,
    shown: Annotated[bool, switch("--show", "Print the recipe with these changes, and run nothing.")] = False,
    output: Annotated[
        str | None, option("-o", "--output", help="The folder for the results.", metavar="FOLDER", default=_RESULTS)
    ] = None,
    **options: Any,
) -> None:
    """Run a whole experiment: JSON, Markdown tables and plots.

    After an interruption, the same command reuses the models that it has measured.
    """
    from rlle.experiments.recipe import as_yaml, find_experiment, list_everyday, list_experiments, read_experiment

    if recipe is None:
        show(recipe_list(list_experiments(), list_everyday()), result=True)
        return
    if shown:
        sys.stdout.write(as_yaml(read_experiment(find_experiment(recipe), preset, overrides or ())))
        return
    with passing_progress():
        report = rlle.run(recipe, preset=preset, data=data, overrides=overrides or (), output=output, **given(options))
    sys.stdout.write(Path(report["folder"], "results.md").read_text(encoding="utf-8"))
    say("note", f"The tables, the JSON and the plots are in {report['folder']}.")


@with_flags(RuntimeSettings)
def demo(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FOLDER", help="Where to write the images and the model.")
    ] = Path("rlle-demo"),
    **options: Any,
) -> None:
    """Run the main job on built-in digits.

    A pretrained ResNet-18 learns the digits 0 to 6, meets 7, 8 and 9, and is taught that those are unknown.
    """
    runtime = given(options)
    RuntimeSettings.checked(runtime)
    require_single_process("demo")
    from rlle.experiments.demo import BACKBONE, IMAGE_SIZE, KNOWN_DIGITS, write_images, write_labels

    write_images(output)
    saved = output / "digits.safetensors"
    folder, model = shlex.quote(str(output)), shlex.quote(str(saved))

    command = f"finetune --backbone {BACKBONE} --image-size {IMAGE_SIZE} --data {folder}/train -o {model}"
    _step("1. Learn the digits 0 to 6", command)
    trained = rlle.finetune(backbone=BACKBONE, data=output / "train", image_size=IMAGE_SIZE, output=saved, **runtime)
    show(finetune_summary(trained), result=True)

    def evaluate(title: str) -> None:
        _step(title, f"evaluate --model {model} --data {folder}/test --ood {folder}/unseen -o {folder}/report.json")
        options = {"model": saved, "ood": output / "unseen", "output": output / "report.json", **runtime}
        show(evaluation_summary(rlle.evaluate(output / "test", **options)), result=True)

    evaluate("2. Measure it on new images of them, and on 7, 8 and 9")

    _step(
        "3. Pick 30 doubtful ones from other, mixed images",
        f"review --model {model} {folder}/pool -o {folder}/review.html",
    )
    picks = rlle.review(output / "pool", model=saved, output=output / "review.html", **runtime)
    write_labels((row.path for row in picks), output / "labels.csv")
    print("You would mark them on that page. Here the data set's own labels fill labels.csv.")

    _step("4. Teach it those", f"teach --model {model} {folder}/labels.csv")
    show(teach_summary(rlle.teach(output / "labels.csv", model=saved, **runtime)), result=True)

    evaluate("5. Measure it again")

    _step("6. Score one image of each digit", f"score --model {model} {folder}/inbox")
    rows = list(rlle.score(output / "inbox", model=saved, **runtime))
    write = table_writer(sys.stdout, terminal_layout(list(KNOWN_DIGITS)))
    for row in rows:
        write(row)
    _step("Next, your own images, with one subfolder per class", "finetune --data FOLDER")


def _step(title: str, command: str) -> None:
    show(Text(f"\n{title}", "bold"), result=True)
    print(f"$ rlle {command}", flush=True)
