"""From `--baselines` and `--train` to fitted scores."""

from collections.abc import Sequence

import torch

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.core.baselines import BASELINES, WITHOUT_TRAINING_IMAGES, fit_baseline
from rlle.core.baselines.scores import OodScore, Reference
from rlle.data.labels import label_tensor
from rlle.errors import InputError, did_you_mean, listing
from rlle.inference.features import Features
from rlle.runtime.events import progress

_ALIASES = {"msp": "max_softmax", "maxlogit": "max_logit", "ddu_diag": "ddu_diagonal"}


def baseline_names(asked: str | Sequence[str], *, has_training_images: bool) -> list[str]:
    """Check a list of names, or one text with commas between them."""
    names: list[str] = []
    for word in ",".join([asked] if isinstance(asked, str) else asked).replace(",", " ").split():
        name = word.lower().replace("-", "_")
        name = _ALIASES.get(name, name)
        if name != "all" and name not in BASELINES:
            hint = did_you_mean(name, BASELINES, 1) or f" Use all, or some of {', '.join(BASELINES)}."
            raise InputError(f"There is no baseline '{word}'.{hint}")
        names += BASELINES if name == "all" else [name]
    names = list(dict.fromkeys(names))
    if not has_training_images and (needy := [name for name in names if name not in WITHOUT_TRAINING_IMAGES]):
        raise InputError(f"The training images are needed for {listing(needy)}. Name them with --train SRC.")
    return names


def fit_baselines(names: Sequence[str], checkpoint: Checkpoint, training: Features | None) -> dict[str, OodScore]:
    reference, fitted = reference_of(checkpoint, training), {}
    with progress("Fitting the baselines", len(names), "baselines") as advance:
        for name in names:
            fitted[name] = fit_baseline(name, reference)
            advance(1)
    return fitted


def reference_of(checkpoint: Checkpoint, training: Features | None) -> Reference:
    """Baselines see the network as one linear classifier, without a branch. Its predictions replace missing labels."""
    heads = checkpoint.classifier.heads
    weight, bias = (tensor.cpu().double() for tensor in heads.network_layer())
    features, labels = torch.empty(0, heads.features), torch.empty(0, dtype=torch.long)
    if training is not None:
        labels_given = label_tensor(training.items, checkpoint.classifier.classes, "--train")
        features = training.values
        labels = checkpoint.classify(features).labels if labels_given is None else labels_given
    return Reference(weight, bias, heads.network_features(features), labels)
