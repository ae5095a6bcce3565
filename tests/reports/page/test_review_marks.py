"""Marks belong to images, and outlive the page on which they were made."""

import pytest
from review_helpers import ADD, CLASSES, card, click, current, learner, marks, saved, write_page


def test_marks_follow_their_images_to_a_new_page_and_those_without_a_card_are_saved_too(page):
    page.open(write_page(5))
    page.press("12unmoor", ADD)
    page.open(write_page([2, 9, 0, 4]))
    assert marks(page) == {1: "unknown", 3: "field"}
    assert (current(page), page.find("#count").text, page.find("#carried b").text) == (2, "2 of 4", "2")
    assert not page.find("#undo").is_enabled()
    page.press("4")
    assert saved(page) == {1: "field", 2: "forest", 3: "unknown", 4: "moor", 10: "moor"}
    click(page, page.find("#earlier button"))
    assert 2 not in saved(page)
    page.press("z")
    assert saved(page)[2] == "forest"
    assert page.cut_off() == page.small_controls() == page.faint_text() == []


def test_a_saved_mark_goes_once_it_is_taught_and_no_other_does(page):
    page.open(write_page(4))
    page.press("111")
    saved(page)
    click(page, card(page, 2, "[data-unknown]"))
    taught = learner(lineage=["second", "first"], taught=[0, 1])
    page.open(write_page([3], model=taught))
    assert saved(page) == {2: "unknown", 3: "field"}
    page.open(write_page([3, 4], model=taught))
    assert saved(page) == {2: "unknown", 3: "field"}


def test_a_mark_whose_class_has_gone_makes_no_class_and_returns_with_it(page):
    page.open(write_page(3))
    page.press("2nmoor", ADD, "2")
    page.open(write_page(2, ["field", "Moor"], learner(lineage=["second", "first"])))
    assert saved(page) == marks(page) == {2: "Moor"}
    assert "“forest” does not count: that class has gone" in card(page, 1, ".mark").text
    page.open(write_page(2, CLASSES, learner(lineage=["third", "second", "first"])))
    assert saved(page) == {1: "forest", 3: "forest"}


@pytest.mark.parametrize(
    ("classes", "model", "expected"),
    [
        (CLASSES, learner(lineage=["other"]), {1: "field", 2: "unknown", 3: "moor"}),
        (["field", "town"], learner(lineage=["other"]), {1: "field"}),
        (CLASSES, learner(path="elsewhere"), {}),
    ],
    ids=["trained again", "other classes", "other file"],
)
def test_another_model_gets_only_the_marks_that_it_shows_and_that_mean_the_same(page, classes, model, expected):
    page.open(write_page(5))
    page.press("1unmoor", ADD, "1u")
    page.open(write_page(3, classes, model))
    assert marks(page) == expected
    assert len(page.find("#file").get_property("textContent").splitlines()) == 1 + len(expected)
    page.open(write_page(5))
    assert len(marks(page)) == 5


def test_unknown_stays_unknown_when_a_class_takes_that_name(page):
    page.open(write_page(2))
    page.press("u")
    page.open(write_page(2, [*CLASSES, "unknown"]))
    page.press("nUnknown", ADD)
    assert saved(page) == {1: "(unknown)", 2: "unknown"}


def test_taking_back_the_only_saved_mark_can_be_saved(page):
    page.open(write_page(2))
    page.press("1")
    saved(page)
    page.press("z")
    assert page.find("#saved").text == "1 not saved yet"
    assert saved(page, lambda: page.press("s")) == {}
    assert page.find("#saved").text == "Nothing to save"


def test_a_page_without_cards_still_saves_earlier_marks(page):
    page.open(write_page(2))
    page.press("1")
    page.open(write_page(0, given_labels=[]))
    page.press("1z")
    assert saved(page) == {1: "field"}
