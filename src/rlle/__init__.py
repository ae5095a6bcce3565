"""Teach a pretrained image classifier to say "I don't know".

The names in `__all__` are the public API. They load on first use, so `import rlle` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

__all__ = [
    "Classifier",
    "Ensemble",
    "GaussianHeads",
    "Heads",
    "InputError",
    "RlleError",
    "Score",
    "Uncertainty",
    "VectorEnsemble",
    "attach",
    "calibrate",
    "decompose",
    "decompose_variance",
    "drift",
    "evaluate",
    "export",
    "finetune",
    "fit_vectors",
    "graft",
    "info",
    "load",
    "repulsion",
    "run",
    "save",
    "score",
    "select",
]

_HOMES = {
    "Classifier": "models.ensemble",
    "Ensemble": "models.ensemble",
    "GaussianHeads": "core.regression",
    "Heads": "core.heads",
    "InputError": "errors",
    "RlleError": "errors",
    "Score": "reports.rows",
    "Uncertainty": "core.uncertainty",
    "VectorEnsemble": "models.vectors",
    "attach": "workflows.attach",
    "calibrate": "workflows.calibrate",
    "decompose": "core.uncertainty",
    "decompose_variance": "core.regression",
    "drift": "workflows.drift",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "finetune": "workflows.finetune",
    "fit_vectors": "workflows.vectors",
    "graft": "models.graft",
    "info": "workflows.info",
    "load": "workflows.modules",
    "repulsion": "core.repulsion",
    "run": "experiments.running",
    "save": "workflows.modules",
    "score": "workflows.score",
    "select": "workflows.select",
}

if TYPE_CHECKING:
    from rlle.core.heads import Heads
    from rlle.core.regression import GaussianHeads, decompose_variance
    from rlle.core.repulsion import repulsion
    from rlle.core.uncertainty import Uncertainty, decompose
    from rlle.errors import InputError, RlleError
    from rlle.experiments.running import run
    from rlle.models.ensemble import Classifier, Ensemble
    from rlle.models.graft import graft
    from rlle.models.vectors import VectorEnsemble
    from rlle.reports.rows import Score
    from rlle.workflows.attach import attach
    from rlle.workflows.calibrate import calibrate
    from rlle.workflows.drift import drift
    from rlle.workflows.evaluate import evaluate
    from rlle.workflows.export import export
    from rlle.workflows.finetune import finetune
    from rlle.workflows.info import info
    from rlle.workflows.modules import load, save
    from rlle.workflows.score import score
    from rlle.workflows.select import select
    from rlle.workflows.vectors import fit_vectors
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'rlle' has no attribute {name!r}")
        return getattr(import_module(f"rlle.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
