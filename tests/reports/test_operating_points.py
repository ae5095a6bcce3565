"""Each operating point is what the real flag gives."""

from pathlib import Path

import numpy as np
import pytest
from helpers import ok, run
from matplotlib.figure import Figure

import rlle
from rlle.data.listing import listed
from rlle.data.opening import open_source
from rlle.reports.operating_points import MAX_ERRORS
from rlle.reports.page.plots import plots_of


def scored_with(line, **flags):
    known = list(rlle.score(line.test, model=line.model, **flags))
    unknown = [row.verdict for row in rlle.score(line.unknown, model=line.model, **flags)]
    wrong = [row.label != Path(row.path).parent.name for row in known if row.verdict == "ok"]
    return {
        "ok_share": len(wrong) / len(known),
        "ok_error": np.mean(wrong) if wrong else None,
        "false_alarm_rate": np.mean([row.verdict == "unknown" for row in known]),
        "caught": {"new": unknown.count("unknown") / 10},
        "unknowns_ok": {"new": unknown.count("ok") / 10},
    }


@pytest.mark.slow
@pytest.mark.parametrize("others", [{}, {"coverage": 0.7, "false_alarm": 0.03, "max_error": 0.06}])
@pytest.mark.parametrize("flag", ["false_alarm", "max_error"])
def test_each_point_is_what_score_gives_with_that_flag(line, flag, others):
    points = rlle.evaluate(line.test, ood=line.unknown, model=line.model, **others)["operating_points"][flag]
    assert len({point["ok_share"] for point in points}) > 1
    assert flag not in others or others[flag] in [point["target"] for point in points]
    for point in points:
        assert point == {"target": point["target"], **scored_with(line, **others | {flag: point["target"]})}


def test_values_that_the_calibration_is_too_small_for_are_left_out(line):
    points = line.report["operating_points"]
    assert [point["target"] for point in points["false_alarm"]] == [0.005, 0.01, 0.02, 0.05, 0.1, 0.2]
    command = ["score", line.test / "dent/part0.bmp", "--model", line.model, "--max-error"]
    taken = [value for value in MAX_ERRORS if run(*command, value).code == 0]
    assert [point["target"] for point in points["max_error"]] == taken
    assert 0.001 not in taken


def test_a_flag_that_the_model_cannot_take_has_no_points(task, model):
    ok("calibrate", "--model", model, "--data", task.test, "--unlabelled", "-o", "rlle.safetensors")
    points = rlle.evaluate(task.test)["operating_points"]
    assert points["max_error"]  # The earlier labelled images still calibrate the label sets.
    assert [point["target"] for point in points["false_alarm"]] == [0.05, 0.1, 0.2]
    ok("attach", *task.backbone, "-o", "raw")
    assert rlle.evaluate(task.strange, model="raw")["operating_points"] == {"false_alarm": None, "max_error": None}


def test_a_gate_names_a_point_by_its_target(line):
    command = ["evaluate", "--model", line.model, "--data", line.test, "--ood", line.unknown, "--require"]
    (gate,) = run(*command, "operating_points.false_alarm.0.2.caught.new>1", expect=1).json["gates"]
    assert gate["value"] == line.report["operating_points"]["false_alarm"][-1]["caught"]["new"]
    assert "0.01, 0.02, 0.05, 0.1." in run(*command, "operating_points.max_error>0").error


def test_a_gate_on_a_missing_point_is_refused_before_any_work(line, no_work):
    gate = "operating_points.max_error.0.001.ok_share>0"
    assert "the report has no" in run("evaluate", "--model", line.model, "--data", line.test, "--require", gate).error


def test_the_plots_draw_the_points(line):
    scorer = rlle.Scorer(line.model)
    known, unknown = (
        scorer.score_set(scorer.features(listed(open_source(folder, "test"), labelled=labelled), "", None), "")
        for folder, labelled in ((line.test, True), (line.unknown, False))
    )
    drawn = {}
    for plot in plots_of(line.report, known, {"new": unknown}, None):
        drawn[plot.name] = Figure().subplots()
        plot.draw(drawn[plot.name])
    points = line.report["operating_points"]

    automation = drawn["automation"]
    bars = zip(automation.get_xticklabels(), automation.patches, strict=True)
    expected = {str(point["target"]): point["ok_share"] for point in points["max_error"]}
    expected["none"] = line.report["in_distribution"]["ok_share"]
    assert {label.get_text(): bar.get_height() for label, bar in bars} == expected

    roc = drawn["roc"]
    dots = roc.collections[0].get_offsets().tolist()
    assert dots == [[point["false_alarm_rate"], point["caught"]["new"]] for point in points["false_alarm"]]
    assert all(dot in roc.lines[0].get_xydata().tolist() for dot in dots)
    start, tenth, end = roc.transData.transform([(0, 0), (0.1, 0), (1, 0)])[:, 0]
    assert (tenth - start) / (end - start) > 0.5
