import sys
from pathlib import Path
from typing import Annotated

import typer

import rlle
from rlle.cli import options
from rlle.cli.options import RUNNING, option, setting, switch
from rlle.cli.terminal import passing_progress, say, show
from rlle.reports.summaries import recipe_list


def run(
    recipe: Annotated[
        str | None, typer.Argument(metavar="RECIPE", help="A name or a YAML file. Without one, lists the recipes.")
    ] = None,
    preset: Annotated[
        str, typer.Option(metavar="NAME", help="full is the published protocol; reduced takes minutes on two cores.")
    ] = "full",
    data: Annotated[
        str | None,
        option("--data", help="Local copies of the data sets, to use in place of downloads.", metavar="FOLDER"),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        option(
            "--set",
            help="Change a setting or a source, such as seeds=2 or data.test=FOLDER. Repeatable.",
            metavar="KEY=VALUE",
        ),
    ] = None,
    shown: Annotated[bool, switch("--show", "Print the recipe with these changes, and run nothing.")] = False,
    output: Annotated[
        str | None,
        option(
            "-o",
            "--output",
            help="Where results go, and resume from.",
            metavar="FOLDER",
            default="rlle-runs/RECIPE[-PRESET]",
        ),
    ] = None,
    device: options.Device = None,
    precision: options.PrecisionChoice = None,
    batch_size: Annotated[
        int | None, setting("batch_size", "Images per backbone pass, in training too.", "N", RUNNING, "the recipe's")
    ] = None,
    workers: options.Workers = None,
) -> None:
    """Run a whole experiment: JSON, Markdown tables and plots.

    The same command goes on after the last finished cell.
    """
    from rlle.experiments import catalogue
    from rlle.experiments.recipe import as_yaml, find_experiment, read_experiment

    if recipe is None:
        show(recipe_list(catalogue.experiments(), catalogue.everyday()), result=True)
        return
    if shown:
        sys.stdout.write(as_yaml(read_experiment(find_experiment(recipe), preset, overrides or ())))
        return
    with passing_progress():
        report = rlle.run(
            recipe,
            preset=preset,
            data=data,
            overrides=overrides or (),
            output=output,
            device=device,
            precision=precision,
            batch_size=batch_size,
            workers=workers,
        )
    sys.stdout.write(Path(report["folder"], "results.md").read_text(encoding="utf-8"))
    say("note", f"The tables, the JSON and the plots are in {report['folder']}.")
