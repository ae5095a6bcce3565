import json
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, ok, run

import rlle
from rlle.reports.gates import parse_gates


@pytest.fixture
def evaluate(task, model):
    return ["evaluate", "--model", model, "--data", task.test, "--ood", f"v1.2={task.strange}"]


@pytest.mark.parametrize(
    ("expression", "passed"),
    [
        *(("a.b>=0.57", True), ("a.b>0.57", False), (" .a.b <= 57% ", True), ("a.b<5.7e-1", False)),
        *(("a.b==.57", True), ("a.b!=0.57", False), ("a.b ≥ 0.6", False), ("a.b\N{NO-BREAK SPACE}>-1", True)),
    ],
)
def test_expressions(expression, passed):
    (gate,) = parse_gates(expression)
    assert gate.check({"a": {"b": 0.57}})["passed"] is passed


def test_a_failed_gate_exits_1_and_still_writes_the_report(evaluate):
    good, bad = "ood.v1.2.scores.novelty.intervals.auroc.low>=0.8", "in_distribution.n>36"
    ok(*evaluate, "--require", good)
    result = run(*evaluate, "--require", bad, "--require", good, "-o", "r.json", expect=1)
    assert "failed: in_distribution.n>36, but it is 36." in result.err
    first, second = json.loads(Path("r.json").read_text())["gates"]
    assert first == {"expression": bad, "value": 36, "limit": 36, "passed": False} and second["passed"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--require", "accuracy>=0.9"], "Did you mean in_distribution.accuracy?"),
        (["--require", "in_distribution.acuracy>=0.9"], "Did you mean in_distribution.accuracy?"),
        (["--require", "ood.near.n>0"], "the report has no ood.near.n"),
        (["--require", "corruptions.mean.accuracy>0"], "the report has no"),
        (["--require", "in_distribution.verdicts>0"], "It holds ok, ambiguous, unknown"),
        *((["--require", text], "in quotes") for text in ("in_distribution.n", "a=1", "a=>1", "a>0,9", "a>nan", "")),
        (["--require", "in_distribution.n>0", "--false-alarm", 0.001], "takes 999 calibration images"),
        (["--require", "in_distribution.coverage>0.99", "--coverage", 0.999], "takes 999 calibration images"),
        (["--html", "same", "--plots", "same"], "already uses"),
        (["--train", "nowhere"], "goes with --baselines"),
        (["--corruption-images", 3], "goes with --corruptions"),
        (["--baselines", "knn"], "--train"),
        (["--baselines", "energi"], "Did you mean energy?"),
        (["--corrupted", "nowhere"], "cifar10-c"),
        (["--corrupted", "."], "is not CIFAR-C"),
        (["--html", "same", "-o", "same"], "already uses"),
    ],
)
def test_a_slip_is_refused_before_any_image_is_read(evaluate, flags, message, no_work):
    assert message in run(*evaluate, *flags).error


def test_a_gate_on_null_or_text_is_refused_and_writes_nothing(task, model):
    command = ["evaluate", "--model", model, "--data", task.strange, "-o", "r.json", "--require"]
    assert "is null" in run(*command, "in_distribution.accuracy>=0").error
    assert "not a number" in run(*command, "in_distribution.source>=0").error
    assert not Path("r.json").exists()


def test_max_unknown_counts_readable_images_and_beats_exit_3(task, model):
    shutil.copytree(task.test, "d")
    shutil.copytree(task.strange, "d/strange")
    share = sum(row.verdict == "unknown" for row in rlle.score("d", model=model)) / 56
    assert 0.3 < share < 0.6
    ok("score", "d", "--model", model, "--max-unknown", share)
    Path("d/broken.png").write_bytes(b"")
    run("score", "d", "--model", model, "--max-unknown", share, expect=3)
    failed = run("score", "d", "--model", model, "--max-unknown", share - 0.001, "-o", "rows.jsonl", expect=1)
    assert "of 56 images" in failed.err and len(Path("rows.jsonl").read_text().splitlines()) == 57


def test_no_gate_passes_in_silence(task, model):
    Path("broken.png").write_bytes(b"")
    gated = ["score", "--max-unknown", 1, "-o", "rows"]
    assert "no image could be read" in run(*gated, "broken.png", "--model", model).error
    assert "takes 999" in run(*gated, task.test, "--model", model, "--false-alarm", 0.001).error
    assert "from 0 to 1" in run("score", task.test, "--model", model, "--max-unknown", 5).error
    ok("attach", *task.backbone)
    for command in (
        [*gated, task.test],
        ["drift", task.test],
        ["evaluate", "--data", task.strange, "--require", "in_distribution.n>0"],
    ):
        assert "needs a calibrated model" in run(*command).error
    assert not Path("rows").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "code"),
    [(["score", "--max-unknown=0.1"], 1), (["drift"], 1), (["score", "--max-unknown=0.1", "-o", "/dev/stdout"], 4)],
)
def test_a_reader_that_leaves_does_not_make_a_gate_pass(task, model, command, code):
    words = [*COMMAND, *command, task.strange, "--model", model]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert process.returncode == code
