"""Baselines that read the classifier's output."""

from rlle.core.baselines.reference import Reference, Scorer
from rlle.core.boundaries import boundary_margin
from rlle.core.uncertainty import decompose, log_probabilities


def max_softmax(reference: Reference) -> Scorer:
    """One minus the top probability."""
    return lambda features: -log_probabilities(reference.logits(features)).amax(1).expm1()


def max_logit(reference: Reference) -> Scorer:
    return lambda features: -reference.logits(features).amax(1)


def entropy(reference: Reference) -> Scorer:
    return lambda features: decompose(reference.logits(features)[:, None]).total


def energy(reference: Reference) -> Scorer:
    return lambda features: -reference.logits(features).logsumexp(1)


def fdbd(reference: Reference) -> Scorer:
    """Minus the mean distance to the decision boundaries, over the distance to the training images' mean."""
    centre = reference.features.mean(0).double()
    return lambda features: (
        -boundary_margin(reference.logits(features), reference.weight, (features - centre).norm(dim=1))
    )
