import json

import pytest
from helpers import ok

import rlle
from rlle.data.items import FileItem


def items_of(task):
    files = [*sorted(task.test.glob("*/00[01].png")), *sorted(task.strange.iterdir())[:6]]
    return [FileItem(str(file), None) for file in files]


def explained(scorer, items):
    return [pair for batch in scorer.explained(items) for pair in batch]


@pytest.mark.parametrize(
    ("novelty", "names"),
    [
        ("fused", {"disagreement", "boundary", "isolation", "distance"}),
        ("epistemic", {"disagreement"}),
        ("total", {"total"}),
    ],
)
def test_the_parts_sum_to_the_novelty(model, task, novelty, names):
    scorer = rlle.Scorer(model, novelty=novelty)
    items = items_of(task)
    pairs = explained(scorer, items)
    assert [row for row, _ in pairs] == scorer.score([item.path for item in items])
    for row, explanation in pairs:
        contributions = [part.contribution for part in explanation.parts]
        assert {part.name for part in explanation.parts} == names
        assert sum(contributions) == pytest.approx(row.novelty)
        assert contributions == sorted(contributions, reverse=True)
        assert json.loads(json.dumps(explanation.to_dict()))["heat"] is None


def test_a_share_counts_the_calibration_images_below(model, task):
    scorer = rlle.Scorer(model)
    features = scorer.features(items_of(task), "images", None)
    calibration = scorer.checkpoint.calibration
    evidence = calibration.scales.standardised(scorer.checkpoint.predict(features.values).evidence).parts
    usual = calibration.scales.standardised(calibration.evidence).parts
    for own, explanation in zip(evidence, scorer.explain(features), strict=True):
        shares = {part.name: part.exceeds for part in explanation.parts}
        expected = (usual < own).double().mean(0).tolist()
        assert [shares[name] for name in ("disagreement", "boundary", "isolation", "distance")] == expected[:4]


def test_examples_add_a_part_and_one_head_drops_one(task):
    ok(*task.finetune, "--method", "map", "--unknown", task.repulsion, "-o", "guided")
    for row, explanation in explained(rlle.Scorer("guided"), items_of(task)):
        assert {part.name for part in explanation.parts} == {"boundary", "isolation", "distance", "resemblance"}
        assert sum(part.contribution for part in explanation.parts) == pytest.approx(row.novelty, abs=1e-5)


def test_an_unreadable_image_has_no_explanation(model, task):
    scorer = rlle.Scorer(model)
    missing = FileItem("missing.png", None)
    (bad, nothing), (good, explanation) = explained(scorer, [missing, items_of(task)[0]])
    assert bad.error and nothing is None
    assert good.verdict and explanation.parts
    assert explained(scorer, [missing]) == [(bad, None)]
