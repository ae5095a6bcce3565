"""What typed text and odd names mean, to the page and to `teach`."""

import os
import shutil
from pathlib import Path

import numpy as np
from browser import every_size
from helpers import ok, strange_picture, table_of
from review_helpers import ADD, button, card, click, learner, marks, saved, write_page
from selenium.webdriver import Keys

import rlle
from rlle.data.listing import listed
from rlle.data.opening import open_source

GROCERIES = ["Apple", "Avocado", "Kiwi", "Leek", "Banana", "Oat-Milk", "Oat-Milk-Light", "Pear", "Peach", "Juice"]
GROCERIES += ["Crème fraîche", "RedBeet", *(f"class {number}" for number in range(18))]


def test_enter_takes_the_one_class_that_fits(page):
    meant = {"ban": "Banana", "oat milk": "Oat-Milk", "light oat": "Oat-Milk-Light", "creme": "Crème fraîche"}
    meant |= {"beet": "RedBeet", "app": "Apple", "class 1": "class 1", "KIWI.": "Kiwi", "(unknown)": "unknown"}
    page.open(write_page(classes=GROCERIES))
    for text in meant:
        page.press("n", text, Keys.ENTER)
    assert list(saved(page).values()) == list(meant.values())


def test_enter_chooses_nothing_among_several_classes_nor_by_the_middle_of_a_word(page):
    page.open(write_page(classes=GROCERIES))
    page.press("npea", Keys.ENTER * 3)
    assert marks(page) == {}
    assert "Several classes fit" in card(page, 1, ".advice").text
    page.press(Keys.DOWN, Keys.DOWN, Keys.ENTER, "nice", Keys.ENTER)
    assert marks(page) == {1: "Peach"}
    assert page.texts(".suggestions bdi") == ["Juice", "ice"]


def test_a_new_class_takes_a_second_enter_or_its_button(page):
    page.open(write_page(classes=GROCERIES))
    page.press("nresi", Keys.ENTER, "n", Keys.ENTER)
    assert marks(page) == {}
    page.press(Keys.ENTER, "nban")
    click(page, card(page, 2, ".new"))
    page.press("nres", Keys.ENTER)
    assert saved(page) == {1: "resin", 2: "ban", 3: "resin"}


def test_neither_a_reload_nor_saving_nor_moving_on_makes_a_class_of_half_a_word(page):
    page.open(write_page(classes=GROCERIES))
    page.press("1nresi")
    page.reload()
    page.press("du")  # As a key, the second would mark the card as unknown.
    assert card(page, 2, "input").get_property("value") == "residu"
    click(page, button(page, 3, "Kiwi"))
    assert saved(page) == marks(page) == {1: "Apple", 3: "Kiwi"}
    assert "without the text on image 2" in page.find("#message").text


@every_size
def test_all_classes_can_be_listed(page, size):
    page.open(write_page(2, GROCERIES), size)
    page.press("a")
    assert sorted(page.texts(".suggestions bdi")) == sorted(GROCERIES)
    assert page.cut_off() == page.small_controls() == page.faint_text() == []
    click(page, button(page, 1, "RedBeet"))
    assert marks(page) == {1: "RedBeet"}
    assert page.all(".suggestions button") == []


def test_what_teach_would_drop_or_refuse_is_refused_with_a_reason(page):
    page.open(write_page(2, GROCERIES))
    no_label = ["N/A", "?", "-", "nan", "#REF!", "-1", "unsorted", "To do", "not_labelled"]
    for text in [*no_label, "Kiwi, pear", '["a", "b"]']:
        page.press("n", text, ADD)
        assert ("means “no label”" if text in no_label else "several labels") in card(page, 1, ".advice").text
        assert marks(page) == {}
        assert page.all(".new") == []
        page.press(Keys.ESCAPE)


def test_teach_reads_each_label_that_the_page_takes_as_the_page_shows_it(page):
    classes = ["N/A", "unsorted", "1"]
    typed = ["n/a", "unsorted", "1.0", "none", "hat", "Hat.", "a, b", "a", "b", "x|y", "y|x", "'-x", "=1", "big  cat"]
    page.open(write_page(len(typed), classes))
    for text in typed:
        page.press("n", text)
        if page.all(".new"):
            click(page, page.find(".new"))
        elif page.all(".current[data-mark]"):
            page.press(Keys.ENTER)
        page.press(Keys.ESCAPE)
    shown = list(marks(page).values())
    assert shown == ["N/A", "unsorted", "1", "none", "hat", "hat", "a, b", "a", "x|y", "-x", "=1", "big cat"]
    items = listed(open_source(page.download(page.find("#save").click)), classes)
    assert [item.label for item in items] == shown


def test_a_model_that_keeps_its_layer_is_offered_no_new_class(page):
    page.open(write_page(2, model=learner(learns_classes=False)))
    page.press("nmoor", ADD)
    assert marks(page) == {}
    assert "can't learn a new class" in card(page, 1, ".advice").text


def test_odd_file_names_pages_and_a_class_that_is_not_utf_8_reach_the_model(page, task):
    odd_class = os.fsdecode(b"bl\xe9")
    shutil.copytree(task.test, "d")
    Path("d/blue").rename(f"d/{odd_class}")
    ok(*task.without_data, "--data", "d", "--head-steps", 20)
    rng = np.random.default_rng(0)
    Path("inbox").mkdir()
    for name in ("a.png\nb.png", os.fsdecode(b"caf\xe9.png"), "back\\slash.png", 'say "hi", #1.png'):
        strange_picture(rng).save(f"inbox/{name}", "PNG")
    strange_picture(rng).save("inbox/scan.tif", save_all=True, append_images=[strange_picture(rng)])
    rows = rlle.review("inbox")
    assert len(rows) == 6
    page.open("review.html")
    page.press("1u2u3u")
    assert not rlle.teach(page.download(page.find("#save").click))["unreadable"]
    digests = {item.path: item.digest() for item in open_source("inbox")}
    table = table_of()
    assert [table.get(digests[row.path]).label for row in rows] == [odd_class, None, "green", None, "red", None]
