"""What `evaluate` prints."""

import copy
import re

import pytest
from helpers import ok
from rich.console import Console
from scipy.stats import binomtest

import rlle
from rlle.reports.summaries.evaluation import evaluation_summary


def printed(report, width=120):
    console = Console(width=width)
    with console.capture() as captured:
        console.print(evaluation_summary(report))
    return [re.split(r" {2,}", text.strip()) for text in captured.get().splitlines()]


def test_unknowns_come_with_their_count_and_interval_and_those_that_pass_follow_the_errors(line):
    rows = printed(line.report)
    new = line.report["ood"]["new"]
    caught = round(10 * new["caught"])
    low, high = binomtest(caught, 10).proportion_ci()
    assert rows[1] == [
        "Unknowns caught",
        f"{10 * caught}.0% of new ({100 * low:.1f} to {100 * high:.1f}), {caught} of 10",
    ]
    title, passing = rows[[row[0] for row in rows].index("Errors among ok") + 1]
    assert title == "Unknowns that are ok"
    assert passing.startswith(f"{new['ok_share']:.1%} of new")
    assert f"{round(10 * new['passed']['good'])} as good" in passing


def test_each_flag_has_a_table_of_what_it_gives(line):
    rows = printed(line.report)
    start = rows.index(["--max-error", "automated", "errors among ok", "new ok"]) + 1
    for row, point in zip(rows[start:], line.report["operating_points"]["max_error"], strict=False):
        assert row[:2] == [str(point["target"]), f"{point['ok_share']:.1%}"]
    known = line.report["in_distribution"]
    shares = (known["false_alarm_rate"], known["ok_share"], known["ok_error"], line.report["ood"]["new"]["caught"])
    assert ["0.05 (in use)", *(f"{share:.1%}" for share in shares)] in rows


def test_the_classes_that_were_hardly_learnt_are_named_in_training_and_in_testing(line):
    assert line.trained.json["calibration"]["accuracy"] > 0.9
    assert re.search(r"hardly learnt dent \(0 of 5 right, \d taken for good\), v1.stain \(0 of 5", line.trained.err)
    (warning,) = [warning for warning in line.report["warnings"] if "hardly learnt" in warning]
    assert re.findall(r"([\w.]+) \(0 of (\d+) right", warning) == [("dent", "36"), ("v1.stain", "8")]
    assert "worn (" not in warning


def test_without_unknowns_it_says_that_they_were_not_measured(task, model):
    result = ok("evaluate", "--model", model, "--data", task.test)
    assert "not measured; add --ood" in result.err
    assert "hardly learnt" not in result.err


@pytest.mark.parametrize(("low", "high", "words"), [(0.1, 0.3, ("better", "worse")), (-0.1, 0.3, ("can't tell",) * 2)])
def test_a_change_is_judged_by_its_interval_and_names_stay_text(task, model, low, high, words):
    report = ok(
        "evaluate", "--model", model, "--against", model, "--data", task.test, "--ood", f"[red]={task.strange}"
    ).json
    report["change"]["ok_share"] = report["change"]["ok_error"] = {"value": 0.2, "low": low, "high": high}
    judged = {row[0]: row[-1] for row in printed(report, width=300)}
    assert (judged["Automated (ok)"], judged["Errors among ok"]) == words
    assert judged["Caught of [red]"] == "can't tell"


def test_more_unknowns_that_pass_are_worse_and_a_few_changed_labels_are_not_none(full):
    report = copy.deepcopy(full[1])
    assert ["Labels changed", "none of the images"] in printed(report)
    report["against"]["ood"]["odd"]["ok_share"] = 0.22
    report["change"]["ood"]["odd"]["ok_share"] = {"value": 0.13, "low": 0.08, "high": 0.18}
    report["change"]["labels_changed"]["value"] = report["change"]["accuracy"]["value"] = 3 / 12_000
    rows = printed(report)
    assert ["Ok of odd", "22.0%", "35.0%", "+13.0", "+8.0 to +18.0", "worse"] in rows
    assert ["Labels changed", "0.03% of the images"] in rows
    assert any(row[0] == "Accuracy" and "+0.03" in row for row in rows)


def test_many_sets_get_further_tables_that_fit_a_terminal(task, model):
    sets = {f"set{number}": task.strange if number % 2 else task.test for number in range(7)}
    report = rlle.evaluate(task.test, ood=sets, model=model)
    in_use = [row[1:] for row in printed(report, width=80) if row[0] == "0.05 (in use)"]
    assert list(map(len, in_use)) == [5, 4, 1]
    assert [cell for row in in_use for cell in row][3:] == [f"{each['caught']:.1%}" for each in report["ood"].values()]
