"""Make a review page without a model, and work it in a browser."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from selenium.webdriver import Keys

from rlle.data.items import FileItem, digest_of
from rlle.data.labels import unknown_label
from rlle.inference.comparison import Comparison, HeatMap, Neighbour
from rlle.inference.rows import Score
from rlle.reports.page.picks import Learner, Pick, Review, Tally
from rlle.reports.page.review import write_review

ADD = Keys.ENTER * 2  # A new class takes both.
CLASSES = ["field", "forest", "riverlake"]
MANY_CLASSES = [*(f"class {number}" for number in range(20)), "riverlake"]


def learner(path="m", lineage=("first",), taught=(), learns_classes=True):
    """`taught` has the numbers of the images that the model has an answer for."""
    lessons = {digest_of(f"inbox/{number}.png"): "field" for number in taught}
    return Learner(path=Path(path), lineage=lineage, lessons=lessons, learns_classes=learns_classes)


def write_page(images=30, classes=CLASSES, model=None, **changes):
    """Write review.html for a count of made-up images, or for their numbers. `changes` are fields of every pick."""
    picks, comparisons = [], []
    for number in range(images) if isinstance(images, int) else images:
        row = Score(path=f"inbox/{number}.png", label=classes[0], confidence=0.8, p_value=0.03, verdict="unknown")
        pick = Pick(row=row, digest=digest_of(row.path), why="rejected", ranking=range(len(classes)))
        picks.append(replace(pick, **changes))
        picture = Image.new("RGB", (64, 64), (8 * number % 256, 120, 90))
        neighbours = [Neighbour(FileItem("train.png", classes[0]), picture.resize((20, 20)))] * 4
        comparisons.append(Comparison(picture, HeatMap(picture, np.eye(4, dtype=np.float32)), neighbours))
    review = Review(
        picks=picks,
        tally=Tally(files=len(picks)),
        classes=classes,
        unknown=unknown_label(classes),
        source="inbox",
        model=model or learner(),
        of_labels="given_labels" in changes,
    )
    write_review(Path("review.html"), review, comparisons)
    return "review.html"


def card(page, number, selector=""):
    return page.find(f"article:nth-of-type({number}) {selector}")


def button(page, number, text):
    find = "return [...arguments[0].querySelectorAll('button')].find((b) => b.lastChild.textContent === arguments[1])"
    return page.js(find, card(page, number), text)


def click(page, element):
    """Scroll to an element as a user would, clear of the header, and click it."""
    if not page.in_view(element):
        page.js("arguments[0].scrollIntoView({ block: 'center' })", element)
        settle(page)
    element.click()


def settle(page):
    """Wait until the page has heard of any scrolling."""
    page.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")


def marks(page):
    """What the cards say that they are marked as, by their numbers."""
    return {number: text for number, text in enumerate(page.texts(".mark bdi"), 1) if text}


def current(page):
    return page.js("return [...document.querySelectorAll('article')].findIndex((a) => a.matches('.current')) + 1")


def saved(page, start=None):
    """The marks in the file that the page saves, by the images' numbers from 1."""
    file = page.download(start or page.find("#save").click)
    rows = list(csv.DictReader(io.StringIO(file.read_text(encoding="utf-8-sig"))))
    labels = {int(Path(row["path"]).stem) + 1: row["label"] for row in rows}
    assert len(labels) == len(rows)
    return labels


def keys_of_new_classes(page):
    """Each as its key and its name, such as `4moor`."""
    return page.js("return [...document.querySelector('.added').children].map((button) => button.textContent)")
