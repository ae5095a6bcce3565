from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import calibrate, decide
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import normalize

from rlle.core.heads import Heads
from rlle.core.landmarks import find_landmarks
from rlle.core.novelty import FUSIONS, Evidence, Scales
from rlle.core.prediction import Predictor


def clusters(count, means):
    labels = torch.randint(len(means), (count,))
    return means[labels] + 0.5 * torch.randn(count, means.shape[1]), labels


def regression(points, labels, gamma):
    """Fit four known classes and any examples."""
    return KernelRidge(alpha=0.1, kernel="rbf", gamma=gamma).fit(points, np.eye(5)[labels])


@pytest.mark.parametrize("novelty", ["fused", "guided"])
def test_it_equals_the_documented_formula(novelty):
    heads, means = Heads(12, 4), 2 * torch.randn(4, 12)
    train, labels = clusters(120, means)
    train[labels == 0] += torch.randn_like(train[labels == 0])
    held, new = clusters(30, means)[0], torch.cat([clusters(5, means)[0], 2 * torch.randn(5, 12)])
    examples = clusters(6 if novelty == "guided" else 0, new[-1:])[0]
    landmarks = find_landmarks(train, labels, 4, 0, examples)
    evidence = Predictor(heads, novelty=novelty, landmarks=landmarks)(held).evidence
    scales = Scales.of(replace(evidence, clusters=torch.zeros(30, dtype=torch.long)))  # test_scaling.py has several.
    actual = Predictor(heads, novelty=novelty, landmarks=landmarks, scales=scales)(new).novelty

    weight, bias = heads.weight.detach().double().numpy(), heads.bias.detach().double().numpy()

    # With fewer images than anchors, the regression is the exact one, which scikit-learn has.
    def power_normalise(rows):
        return normalize(np.sign(rows) * np.sqrt(np.abs(rows)))

    points = power_normalise(train.double().numpy())
    both = power_normalise(torch.cat([train, examples]).double().numpy())
    ridge = regression(points, labels.numpy(), 1 / points.var(0).sum())
    second = regression(both, np.array([*labels, *[4] * len(examples)]), 1 / points.var(0).sum())

    def support(z):
        return ridge.predict(power_normalise(z[None]))[0, :4].max()

    def resemblance(z):
        *known, unknown = second.predict(power_normalise(z[None]))[0]
        return 3 * unknown - max(known)

    def parts(z):
        p = np.exp(weight @ z + bias)
        p /= p.sum(1, keepdims=True)
        information = (p * np.log(p / p.mean(0))).sum(1).mean()
        w, f = weight.mean(0), weight.mean(0) @ z + bias.mean(0)
        top, radius = f.argmax(), np.linalg.norm(z - train.double().numpy().mean(0))
        margin = np.mean([(f[top] - f[c]) / np.linalg.norm(w[top] - w[c]) for c in range(4) if c != top]) / radius
        distance = 1 - (landmarks.prototypes.numpy() @ z).max() / np.linalg.norm(z)
        return [np.log(information), -margin, 1 - support(z), distance, resemblance(z)]

    usual = np.array([parts(z) for z in held.double().numpy()])
    z = (np.array([parts(z) for z in new.double().numpy()]) - usual.mean(0)) / usual.std(0, ddof=1)
    assert (z[:, 3] > 2).any() and (z[:, 3] < 2).any()
    usual_parts, distance = 0.5 * z[:, 0] + z[:, 1], 2 * np.maximum(z[:, 3] - 2, 0)
    expected = usual_parts + 2 * z[:, 2] + distance
    if novelty == "guided":
        by_examples = usual_parts / 2 + 2 * z[:, 4] + distance
        assert (by_examples > expected).any() and (by_examples < expected).any()
        expected = np.maximum(expected, by_examples)
    assert actual.numpy() == pytest.approx(expected, rel=5e-3, abs=0.03)


def test_an_exact_copy_of_a_calibration_image_is_never_more_novel_than_it():
    evidence = Evidence(torch.randn(3, 4).double()[torch.randint(3, (39,))], torch.randint(2, (39,)))
    fusion = FUSIONS["fused"]
    assert (fusion.fuse_held_out(evidence) >= fusion.fuse(Scales.of(evidence).standardised(evidence))).all()


def test_prototypes_find_every_class_however_small():
    means = torch.eye(40) * 20
    labels = torch.cat([torch.zeros(500, dtype=torch.long), torch.arange(40)])
    prototypes = find_landmarks(means[labels] + 0.1 * torch.randn(540, 40), labels, 40, 0).prototypes
    assert (prototypes.amax(0) > 0.99).all() and prototypes.norm(dim=1).tolist() == pytest.approx([1] * 40)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_it_stays_finite_when_the_images_are_few_and_all_the_same(count):
    heads, same = Heads(6, 2, 1), torch.ones(count, 6)
    landmarks = find_landmarks(same, torch.zeros(count, dtype=torch.long), 2, 0)
    calibration = calibrate(Predictor(heads, novelty="fused", landmarks=landmarks)(same), None)
    predict = Predictor(heads, novelty="fused", landmarks=landmarks, scales=calibration.scales)
    assert calibration.scores["novelty"].isfinite().all()
    assert predict(torch.cat([torch.zeros(1, 6), same, torch.randn(3, 6)])).novelty.isfinite().all()


@pytest.mark.parametrize(("held", "population"), [(39, 3000), (99, 3000), (99, 30)], ids=["few", "more", "ties"])
def test_the_false_alarm_rate_and_the_coverage_hold_over_many_splits(held, population):
    heads, means = Heads(12, 4), torch.randn(4, 12)
    heads.weight.data += 0.3 * means
    landmarks = find_landmarks(*clusters(300, means), 4, 0)
    features, labels = clusters(population, means)
    labels = torch.where(torch.rand(population) < 0.2, torch.randint(4, (population,)), labels)
    alarms, covered = [], []
    for _ in range(200):
        old, new = torch.randint(population, (held,)), torch.randint(population, (200,))
        calibration = calibrate(Predictor(heads, novelty="fused", landmarks=landmarks)(features[old]), labels[old])
        prediction = Predictor(heads, novelty="fused", landmarks=landmarks, scales=calibration.scales)(features[new])
        decisions = decide(prediction, calibration, false_alarm=0.05, coverage=0.9)
        alarms.append(decisions.verdicts.count("unknown") / 200)
        covered.append(decisions.label_sets[range(200), labels[new]].double().mean().item())
    # Ties, and scaling few images by each other, may only make it more cautious.
    assert (0.01 if population < held else 0.036) < np.mean(alarms) < 0.057
    assert 0.888 < np.mean(covered) < (0.95 if population < held else 0.912)
