"""With `--groups`, the intervals of `evaluate` count groups."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import ok
from scipy.stats import binomtest

import rlle
from rlle.reports.classes import class_warnings
from rlle.settings import Targets


def as_parts(source, target, shots):
    """Each image becomes a part with that many equal shots."""
    for part, file in enumerate(sorted(source.rglob("*.png"))):
        folder = target / file.parent.relative_to(source)
        folder.mkdir(parents=True, exist_ok=True)
        for shot in range(shots):
            shutil.copy(file, folder / f"{target.name}-part{part}_{shot}.png")
    return target


@pytest.fixture(scope="module")
def grouped(task, tmp_path_factory):
    root = tmp_path_factory.mktemp("grouped")
    data = as_parts(task.train, root / "train", 1)
    ok(*task.without_data, "--data", data, "--groups", r"^\w+-part\d+", "--head-steps", 20, "-o", root / "model")
    return root / "model"


def ends_in(section, key=""):
    """Every end of an interval, by its key."""
    if isinstance(section, dict):
        return {name: end for part, each in section.items() for name, end in ends_in(each, f"{key}.{part}").items()}
    return {key: section} if key.endswith((".low", ".high")) or ".passed_high." in key else {}


def test_six_shots_of_each_part_give_the_intervals_of_one(task, model, grouped):
    def report_of(shots, **options):
        test, odd = (
            as_parts(*pair, shots) for pair in [(task.test, Path(f"t{shots}")), (task.strange, Path(f"o{shots}"))]
        )
        return rlle.evaluate(test, ood={"odd": odd}, **{"model": grouped, "against": model} | options)

    one = report_of(1)
    six = report_of(6, html="p.html")
    assert (one["in_distribution"]["groups"], six["in_distribution"]["groups"]) == (None, 36)
    assert six["ood"]["odd"]["groups"] == 20
    assert len(ends_in(one)) > 60
    assert ends_in(six) == pytest.approx(ends_in(one), abs=0.03)
    red = one["in_distribution"]["per_class"]["red"]
    low, high = binomtest(round(12 * red["accuracy"]), 12).proportion_ci()
    page = Path("p.html").read_text()
    assert f"{100 * low:.1f} to {high:.1%}" in page.partition('id="classes"')[2].partition("</section>")[0]
    assert "216 in 36 groups" in page

    swapped = report_of(6, model=model, against=grouped)
    assert swapped["in_distribution"]["groups"] is None
    assert swapped["change"]["accuracy"]["low"] == pytest.approx(-six["change"]["accuracy"]["high"])


def test_one_group_proves_next_to_nothing(task, grouped):
    Path("t/red").mkdir(parents=True)
    Path("t/blue").mkdir()
    for file in [*task.test.glob("red/*"), *task.test.glob("blue/*")]:
        shutil.copy(file, f"t/{file.parent.name}/t-part1_{file.name}")
    intervals = rlle.evaluate("t", model=grouped, html="p.html")["in_distribution"]["intervals"]
    assert intervals["accuracy"]["low"] <= 0.0251
    assert intervals["nll"] is None


def test_one_part_that_fails_in_all_its_shots_is_no_clear_failure_of_its_class():
    parts = torch.arange(4).repeat(6)
    labels = torch.zeros(24, dtype=torch.long)
    assert class_warnings(labels, parts == 0, None, ["a", "b"], Targets())
    assert not class_warnings(labels, parts == 0, None, ["a", "b"], Targets(), groups=parts)
