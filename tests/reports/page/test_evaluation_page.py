"""What the evaluation page holds."""

import base64
import io
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import ok
from PIL import Image

import rlle
from rlle.core.baselines import BASELINES
from rlle.data.corruptions import CORRUPTIONS


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def images(self, kind):
        return [given for tag, given in self.tags if tag == "img" and given["src"].startswith(f"data:image/{kind}")]


def test_the_page_needs_nothing_else_and_shows_every_part(task, model, full):
    folder, report = full
    page = Page(folder / "page.html")
    assert all(given.get(key, "data:").startswith("data:") for _, given in page.tags for key in ("src", "href"))
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    assert f"{report['ood']['odd']['verdicts']['unknown']:.1%} of odd" in page.text
    assert all(name in page.text for name in (*BASELINES, *CORRUPTIONS))
    assert "Ok of odd" in page.text
    assert "The label differs for none of all" in page.text
    names = {"novelty", "roc", "uncertainty", "reliability", "rejection", "severity-accuracy", "severity-ece"}
    names |= {"automation", "confusion"}
    assert {file.name for file in (folder / "plots").iterdir()} == {f"{n}.{k}" for n in names for k in ("png", "svg")}
    assert len(page.images("svg")) == len(names)

    first = next(given for given in page.images("jpeg") if given["title"].startswith(str(task.test)))
    assert first["title"] == max(rlle.score(task.test, model=model), key=lambda row: row.novelty).path
    shown = Image.open(io.BytesIO(base64.b64decode(first["src"].partition(",")[2])))
    assert np.mean(shown, (0, 1)) == pytest.approx(np.mean(Image.open(first["title"]), (0, 1)), abs=8)


def test_the_page_keeps_names_as_text_and_shows_mistakes(task, model):
    name = '"><script>alert(1)<$x^$'
    shutil.copytree(task.test, "d")
    shutil.copy("d/red/000.png", f"d/blue/{name}.png")
    ok("evaluate", "--model", model, "--data", "d", "--ood", f"{name}={task.strange}", "--html", "p.html")
    page = Page("p.html")
    assert "script" not in {tag for tag, _ in page.tags} and name in page.text
    assert f"d/blue/{name}.png" in [given["title"] for given in page.images("jpeg")] and "true class blue" in page.text


def test_a_page_can_be_made_without_labels_calibration_or_unknowns(task):
    ok("attach", *task.backbone)
    ok("evaluate", "--data", task.strange / "000.png", "--html", "p.html", "--corruptions")
    text = Page("p.html").text
    assert "not calibrated" in text and "no labels" in text and "None" not in text


def test_a_class_with_more_mistakes_than_fit_says_so(line, monkeypatch):
    monkeypatch.setattr("rlle.reports.page.galleries._MOST_MISTAKES", 6)
    rlle.evaluate(line.test, model=line.model, html="p.html")
    mistakes = Path("p.html").read_text().partition('id="mistakes"')[2]
    assert 0 < mistakes.count("<img") <= 6
    assert "36 of 36 wrong" in mistakes
    assert 'Taken for <span class="name">good</span> (' in mistakes
    assert "lists them all" in mistakes
