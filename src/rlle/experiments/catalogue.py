"""The shipped recipes, each with one line about it."""

from rlle.experiments.recipe import read_experiment
from rlle.workflows.recipes import EVERYDAY, EXPERIMENTS, shipped


def experiments() -> dict[str, str]:
    recipes = {name: read_experiment(path) for name, path in shipped(EXPERIMENTS).items()}
    return {name: f"{values['title']}. {values['source']}" for name, values in recipes.items()}


def everyday() -> dict[str, str]:
    """Each starts with a comment."""
    return {name: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for name, path in shipped(EVERYDAY).items()}
