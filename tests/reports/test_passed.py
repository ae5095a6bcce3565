"""The share of each class and each OOD set that is ok with each label."""

import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ok, run
from scipy.stats import binomtest

import rlle
from rlle.reports.gates import parse_gates
from rlle.reports.passed import passed_by_class


def expected_from(rows, classes):
    counts = {label: sum(row.verdict == "ok" and row.label == label for row in rows) for label in classes}
    shares = {label: count / len(rows) for label, count in counts.items()}
    highs = {label: binomtest(count, len(rows)).proportion_ci().high for label, count in counts.items()}
    return shares, pytest.approx(highs)


def test_the_shares_follow_from_the_rows_of_score(line):
    classes = line.report["model"]["classes"]
    known = line.report["in_distribution"]
    for name in classes:
        rows = list(rlle.score(line.test / name, model=line.model))
        assert (known["passed"][name], known["passed_high"][name]) == expected_from(rows, classes)
    new = line.report["ood"]["new"]
    assert (new["passed"], new["passed_high"]) == expected_from([*rlle.score(line.unknown, model=line.model)], classes)
    assert known["passed"]["dent"]["good"] > 0.5
    assert new["ok_share"] == pytest.approx(sum(new["passed"].values()))
    assert list(new["intervals"]["caught"].values()) == pytest.approx(
        binomtest(round(10 * new["caught"]), 10).proportion_ci()
    )


def test_per_class_bounds_the_escapes_and_a_gate_sees_it(line):
    command = ["evaluate", "--model", line.model, "--data", line.test, "--coverage", 0.8]
    command += ["--require", "in_distribution.passed.dent.good<=0.2"]
    command += ["--require", "in_distribution.passed.v1.stain.good<=0.2"]
    assert not any(gate["passed"] for gate in run(*command, expect=1).json["gates"])
    ok(*command, "--per-class")


def test_a_class_without_images_passes_no_gate(line):
    shutil.copytree(line.test / "good", "d/good")
    gate = "in_distribution.passed.dent.good<=0.01"
    assert "is null" in run("evaluate", "--model", line.model, "--data", "d", "--require", gate).error


def test_with_many_classes_the_zeros_are_left_out_and_gates_still_read_them():
    labels = torch.arange(200).repeat_interleave(10)
    predicted = labels.clone()
    predicted[:3] = 7
    known = SimpleNamespace(
        ok=torch.ones(2000, dtype=bool),
        labels=labels,
        groups=None,
        prediction=SimpleNamespace(labels=predicted, tells_classes_apart=True),
    )
    section = passed_by_class(known, [f"c{number}" for number in range(200)])
    assert json.loads(json.dumps(section))["passed"]["c0"] == {"c0": 0.7, "c7": 0.3}
    gates = parse_gates(["passed.c0.c7<1", "passed.c0.c8<1", "passed_high.c0.c8<1"])
    assert [gate.check(section)["value"] for gate in gates] == pytest.approx([0.3, 0, 1 - 0.025 ** (1 / 10)])


def test_the_inspection_line_of_the_docs_runs(line):
    text = (Path(__file__).parents[2] / "docs" / "evaluation.md").read_text()
    (script,) = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    Path("parts").mkdir()
    Path("parts/test").symlink_to(line.test)
    Path("parts/new-defects").symlink_to(line.unknown)
    shutil.copy(line.model, "rlle.safetensors")
    evaluate, _ = map(shlex.split, script.replace("\\\n", "").splitlines())
    # Five images of a defect are too few for its coverage, so it is in every label set, and no good part is ok.
    gates = run(*evaluate[1:], expect=1).json["gates"]
    assert {gate["expression"].split(".")[1]: gate["passed"] for gate in gates} == {
        "passed_high": True,
        "new": True,
        "passed": False,
    }
