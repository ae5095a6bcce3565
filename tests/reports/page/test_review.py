"""The review page in real browsers: what is saved is what was meant."""

import base64
import csv
import io
import random
import re
import shutil
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from browser import NARROW, SHORT, WIDE, every_size
from bs4 import BeautifulSoup
from helpers import ok, write_classes
from PIL import Image
from review_helpers import (
    ADD,
    CLASSES,
    MANY_CLASSES,
    button,
    card,
    click,
    current,
    keys_of_new_classes,
    marks,
    saved,
    settle,
    write_page,
)
from selenium.webdriver import Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput

import rlle
from rlle.data.items import digest_of
from rlle.data.marks import written_hash
from rlle.inference.explanation import REASONS, Part
from rlle.reports.page.picks import Why

AWKWARD = ["=1+1", 'say "hi", <b>', "</script><img src=x onerror=alert(1)>".replace("/", "\N{DIVISION SLASH}"), "猫"]


@every_size
def test_after_a_reload_the_next_key_marks_the_next_card_and_can_be_undone(page, size):
    page.open(write_page(), size)
    page.press("1" * 15)
    page.reload()
    assert page.in_view(card(page, 16, "img"))
    page.press("2")
    fifteen = dict.fromkeys(range(1, 16), "field")
    assert saved(page) == marks(page) == fifteen | {16: "forest"}
    page.reload()
    page.press("z")
    assert (marks(page), current(page)) == (fifteen, 16)
    page.press(Keys.LEFT, "3")
    page.actions().key_down(Keys.CONTROL).send_keys("z").key_up(Keys.CONTROL).perform()
    assert marks(page) == fifteen
    page.find("#undo").click()
    assert list(marks(page)) == list(range(1, 15))


@every_size
def test_a_key_marks_only_a_card_in_view(page, size):
    page.open(write_page(), size)
    page.js("arguments[0].scrollIntoView()", card(page, 20))
    settle(page)
    page.press("u")
    assert marks(page) == {20: "unknown"}
    # This key comes before the page has heard of the scrolling.
    page.js("scrollTo(0, 0); document.body.dispatchEvent(new KeyboardEvent('keydown', { key: '1', bubbles: true }))")
    assert marks(page) == {20: "unknown"}
    assert page.in_view(card(page, 21, "img"))


def test_a_key_too_many_leaves_the_last_card_alone(page):
    page.open(write_page(2))
    page.press("12u")
    page.reload()
    page.press("u")
    assert marks(page) == {1: "field", 2: "forest"}
    page.press(Keys.LEFT, "x")
    assert marks(page) == {1: "field"}


@every_size
def test_a_click_moves_on_and_a_double_click_marks_one_card(page, size):
    page.open(write_page(), size)
    click(page, button(page, 1, "forest"))
    page.press("3")
    page.actions().double_click(button(page, 3, "field")).perform()
    # The page has scrolled, so on the smaller windows the pointer is now over the next card's button.
    page.actions().double_click(button(page, 4, "forest")).perform()
    click(page, button(page, 1, "forest"))
    assert marks(page) == {1: "forest", 2: "riverlake", 3: "field", 4: "forest"}
    click(page, button(page, 1, "Clear"))
    assert list(marks(page)) == [2, 3, 4]


def test_a_tap_marks_a_card_and_leaves_the_page_where_it_is(page):
    page.open(write_page(), NARROW)
    finger = ActionBuilder(page.driver, mouse=PointerInput("touch", "finger"), duration=0)
    finger.pointer_action.click(button(page, 1, "forest"))
    finger.perform()
    assert page.wait(lambda: marks(page)) == {1: "forest"}
    assert page.js("return scrollY") == 0


def test_a_held_key_acts_once(page):
    def hold(key):
        if page.name == "firefox":
            actions = page.actions()
            for _ in range(8):
                actions.key_down(key)
            actions.key_up(key).perform()
            return
        for number in range(8):  # Chromium's driver does not mark a key's repeats as such.
            event = {"type": "keyDown", "key": key, "text": key, "autoRepeat": number > 0}
            page.driver.execute_cdp_cmd("Input.dispatchKeyEvent", event)
        page.driver.execute_cdp_cmd("Input.dispatchKeyEvent", {"type": "keyUp", "key": key})

    page.open(write_page())
    hold("u")
    hold("n")
    page.press("nut", ADD)
    assert marks(page) == {1: "unknown", 2: "nut"}


def test_keys_work_with_caps_lock_and_in_another_alphabet(page):
    page.open(write_page())
    page.press("UUZNMoor", ADD)
    event = "new KeyboardEvent('keydown', { key: '\\u0433', code: 'KeyU', bubbles: true })"
    page.js(f"document.body.dispatchEvent({event})")
    assert saved(page, lambda: page.press("S")) == {1: "unknown", 2: "Moor", 3: "unknown"}


def test_the_whole_name_of_a_class_counts_without_enter(page):
    page.open(write_page())
    page.press("nfield")
    assert page.find("#count").text == "1 of 30"
    assert saved(page) == {1: "field"}
    click(page, card(page, 2, "input"))
    page.press(" Forest")
    click(page, card(page, 3, "input"))
    page.press("UNKNOWN")
    page.reload()
    page.press(Keys.ENTER, "nnever mind", Keys.ESCAPE)
    assert saved(page) == marks(page) == {1: "field", 2: "forest", 3: "unknown"}


@pytest.mark.parametrize("classes", [CLASSES, MANY_CLASSES], ids=["few", "many"])
def test_a_click_on_a_class_replaces_the_start_of_its_name(page, classes):
    page.open(write_page(classes=classes), SHORT)
    page.press("nriv")
    assert page.in_view(button(page, 1, "riverlake"))
    button(page, 1, "riverlake").click()
    assert saved(page) == marks(page) == {1: "riverlake"}
    assert keys_of_new_classes(page) == []


def test_new_classes_keep_their_keys_and_an_unused_one_goes(page):
    page.open(write_page())
    page.press(Keys.RIGHT, "nmoor", ADD, Keys.LEFT * 2, "nbaech", ADD, Keys.RIGHT, "ndune", ADD)
    page.press(Keys.LEFT * 3, "nbeach", ADD)
    page.reload()
    assert keys_of_new_classes(page) == ["4moor", "5beach", "6dune"]
    page.press(Keys.LEFT * 2, "x")
    page.reload()
    assert keys_of_new_classes(page) == ["5beach", "6dune"]
    page.press("6", Keys.LEFT * 2, "nBeach", ADD)
    assert marks(page) == {1: "Beach", 2: "dune", 3: "dune"}
    page.press("zzz")
    assert keys_of_new_classes(page) == ["4moor", "5beach", "6dune"]


def test_a_doubted_label_can_be_kept(page):
    page.open(write_page(3, MANY_CLASSES, given_labels=["riverlake"]))
    page.press("k1")
    click(page, card(page, 3, "[data-keep]"))
    assert saved(page) == marks(page) == {1: "riverlake", 2: "class 0", 3: "riverlake"}


def test_the_page_shows_what_is_saved(page):
    page.open(write_page())
    assert not page.find("#save").is_enabled()
    page.press("11nmoor", ADD)
    assert page.find("#saved").text == "3 not saved yet"
    file = page.download(page.find("#save").click)
    page.reload()
    assert page.find("#saved").text == "All saved"
    assert page.texts("#totals li") == ["field: 2", "moor (a new class): 1"]
    assert file.read_bytes() == b"\xef\xbb\xbf" + page.find("#file").get_property("textContent").encode()
    assert file.read_text("utf-8-sig").startswith("path,label,rlle_hash\n")
    hashed = written_hash(digest_of("inbox/0.png"))
    assert (
        file.read_bytes().splitlines(keepends=True)[1] == f'"{Path.cwd()}/inbox/0.png","field","{hashed}"\r\n'.encode()
    )
    page.press(Keys.LEFT * 2, "2x")
    assert page.texts(".mark")[:3] == ["Marked as field (saved)", "Marked as forest (not saved yet)", "Not marked"]
    assert page.find("#saved").text == "2 not saved yet"
    assert not page.find("#renamed").is_displayed()
    saved(page)
    assert page.find("#renamed").is_displayed()


def test_two_tabs_lose_none_of_each_others_marks(page):
    page.open(write_page())
    first = page.driver.current_window_handle
    page.press("1")
    page.driver.switch_to.new_window("tab")
    page.open("review.html")
    page.press("2")
    page.driver.close()
    page.driver.switch_to.window(first)
    page.wait(lambda: len(marks(page)) == 2)
    page.press(Keys.RIGHT, "3")
    assert saved(page) == {1: "field", 2: "forest", 3: "riverlake"}


def test_without_storage_it_warns_and_still_saves(page):
    page.open(write_page())
    page.js("Storage.prototype.setItem = () => { throw new DOMException('full', 'QuotaExceededError'); }")
    page.press("1")
    assert page.find("#volatile").is_displayed()
    assert saved(page) == {1: "field"}


@every_size
@pytest.mark.parametrize("changes", [{}, {"given_labels": ["hat"]}], ids=["novel", "labels"])
def test_the_buttons_are_in_view_large_and_legible(page, size, changes):
    classes = ["dress", "hat", "outwear", "pants", "shoes", "shorts", "t-shirt"]
    page.open(write_page(4, classes, **changes), size)
    for number in (1, 2, 3):
        needed = page.all(f"header button, article:nth-of-type({number}) :is(.views img, [data-class], [data-unknown])")
        assert all(map(page.in_view, needed))
        assert page.faint_text() == []
        page.press("1")
    assert page.small_controls() == []
    assert page.cut_off() == []


def test_long_names_stay_within_a_phone(page):
    page.open(write_page(2, ["a_very_long_name_without_any_space_" * 3, "b"]), (320, 560))
    page.press("n", "x" * 80, ADD)
    assert page.cut_off() == []


def test_printed_cards_are_whole_and_show_their_marks(page):
    page.open(write_page(12))
    page.press("2u")
    sheets = [" ".join(sheet.extract_text().split()) for sheet in page.printed()]
    for text in sheets:
        starts = text.count("Best guess")
        assert text.count("Red marks") == text.count("most like it") == starts
        assert text.count("Marked as") + text.count("Not marked") == starts
    assert re.findall(r"inbox/(\d+)\.png", " ".join(sheets)) == list(map(str, range(12)))
    assert "Marked as forest" in sheets[0]
    assert "Clear" not in sheets[0]


def static_card(**changes):
    return BeautifulSoup(Path(write_page(1, **changes)).read_text(), "html.parser").article


@pytest.mark.parametrize("name", REASONS)
def test_each_reason_is_a_plain_sentence_that_appears_only_where_it_stands_out(name):
    share = "It is more unusual than 97% of the images that the model knows."
    assert static_card(parts=[Part(name, 1.0, 0.5)]).select_one(".signs").text == share
    shown = static_card(parts=[Part(name, 1.0, 0.95)])
    assert re.fullmatch(rf"[A-Z][a-z ]+\. {share}", shown.select_one(".signs").text)
    assert not re.search("head|novel|calibrat|epistemic", shown.text)
    assert shown.select_one(".heat figcaption").text == "Red marks what is unusual."


def test_each_kind_of_pick_has_its_own_words():
    sides, others = get_args(get_args(Why)[0]), get_args(get_args(Why)[1])
    texts = {why: static_card(why=why).select_one(".why").text for why in (*sides, *others)}
    assert len(set(texts.values())) == 6
    assert "Keeping its label brings it back" in texts["stray"]


def test_a_card_names_its_shots_as_text():
    shots = ["inbox/<b>.png", "inbox/two\nlines.png"]
    shown = static_card(shots=shots).select_one(".shots")
    assert shown.summary.text == "It stands for 2 more shots"
    assert [entry.text for entry in shown.select("li")] == ["inbox/<b>.png", "inbox/two\\nlines.png"]


def test_a_model_of_one_class_makes_no_guess():
    assert static_card(classes=["good"]).h2.text.split() == ["1.", "Is", "this", "good?"]


def test_the_heat_is_drawn_where_it_is():
    source = static_card().select_one(".heat img")["src"]
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(source.split(",")[1]))), int)
    redness = pixels[8::16, 8::16, 0] - pixels[8::16, 8::16, 2]
    assert np.array_equal(redness > 100, np.eye(4, dtype=bool))


class Intentions:
    """What a user who works the page means it to hold. It shares no code with the page."""

    def __init__(self):
        self.marks = {}
        self.earlier = []

    def mark(self, number, label):
        if self.marks.get(number) != label:
            self.earlier.append(self.marks)
            self.marks = {key: value for key, value in (self.marks | {number: label}).items() if value}

    def undo(self):
        if self.earlier:
            self.marks = self.earlier.pop()


@pytest.mark.slow
@pytest.mark.parametrize("size", [WIDE, NARROW], ids=["wide", "narrow"])
def test_after_any_sequence_of_actions_the_file_and_the_cards_hold_what_was_meant(page, size):
    rng = random.Random(size.width)
    meant = Intentions()
    page.open(write_page(12), size)
    typed_as = {"moor": "moor", "a, b": "a, b", "dune ": "dune", "FOREST": "forest", "Unknown": "unknown"}

    def press_a_key():
        number = current(page)
        if not number or not page.in_view(card(page, number, "img")):
            page.press(Keys.LEFT)
            return
        chosen = rng.choice(page.all(".current button[data-key]"))
        key = chosen.get_attribute("data-key")
        meant.mark(number, page.js("return arguments[0].querySelector('bdi')?.textContent", chosen))
        page.press(rng.choice([key, key.upper()]))

    def click_a_class(number=None):
        number = number or rng.randint(1, 12)
        label = rng.choice([*CLASSES, "unknown"])
        click(page, button(page, number, label))
        meant.mark(number, label)

    def double_click_a_class():
        number = rng.randint(1, 12)
        page.js("arguments[0].scrollIntoView({ block: 'center' })", button(page, number, "field"))
        page.actions().double_click(button(page, number, "field")).perform()
        meant.mark(number, "field")

    def type_a_class():
        number = rng.randint(1, 12)
        text = rng.choice(list(typed_as))
        click(page, card(page, number, "input"))
        page.press(text)
        known = {*CLASSES, "unknown", *(label for other, label in meant.marks.items() if other != number)}
        counts = typed_as[text] in known
        assert marks(page) == meant.marks | ({number: typed_as[text]} if counts else {})
        ending = rng.choice(["enter", "escape", "own button", "other card", "save", "reload", "undo"])
        if ending == "enter" or (counts and ending not in ("escape", "own button")):
            meant.mark(number, typed_as[text])
        {
            "enter": lambda: page.press(ADD),
            "escape": lambda: page.press(Keys.ESCAPE),
            "own button": lambda: click_a_class(number),
            "other card": lambda: click_a_class(number % 12 + 1),
            "save": save,
            "reload": page.reload,
            "undo": undo,
        }[ending]()
        field = card(page, number, "input")
        if field.get_property("value"):  # Unfinished text waits in its field.
            click(page, field)
            page.press(Keys.ENTER if counts else Keys.ESCAPE)

    def undo():
        if page.find("#undo").is_enabled():
            page.find("#undo").click()
        meant.undo()

    def move():
        page.press(rng.choice([Keys.LEFT, Keys.RIGHT]) * rng.randint(1, 4))

    def scroll():
        page.js("scrollTo(0, arguments[0] * document.body.scrollHeight)", rng.random())

    def save():
        if meant.marks:
            assert saved(page) == meant.marks

    actions = [press_a_key, click_a_class, double_click_a_class, type_a_class, undo, move, scroll, save, page.reload]
    keys = {}
    for step, action in enumerate(rng.choices(actions, [8, 3, 1, 5, 2, 2, 1, 1, 2], k=150)):
        action()
        settle(page)
        assert marks(page) == meant.marks, f"step {step}, {action.__name__}"
        pressed = page.texts("[aria-pressed=true] bdi")
        assert pressed == [meant.marks[number] for number in sorted(meant.marks)]
        before = keys
        keys = {text[1:]: text[0] for text in keys_of_new_classes(page)}
        assert keys.keys() == set(meant.marks.values()) - {*CLASSES, "unknown"}
        assert all(keys[label] == before[label] for label in keys.keys() & before.keys())
    assert len(meant.marks) > 5
    save()


@pytest.mark.slow
def test_awkward_names_stay_text_and_reach_the_model(page, task):
    ok(*task.without_data, "--head-steps", 20, "--data", write_classes(Path("d"), dict.fromkeys(AWKWARD, 8), 0))
    rlle.review(shutil.copytree(task.strange, 'in, "<box> & é' + "x" * 90), n=8)
    classes = rlle.info()["classes"]
    page.open("review.html", NARROW)
    assert page.all("bdi > *, img[src=x]") == []
    assert page.texts("article:first-of-type [data-class] bdi") == classes
    for keys in ("2un-new, u1", f"{ADD}5{Keys.RIGHT}3n</script> new", f"{ADD}u"):
        page.press(keys)
        settle(page)  # Firefox scrolls to typed text a frame later, and no person is faster than that.
    page.reload()
    expected = [classes[1], "unknown", "-new, u1", "-new, u1", classes[2], "</script> new", "unknown"]
    assert list(marks(page).values()) == expected
    assert page.cut_off() == []
    file = page.download(page.find("#save").click)
    labels = [row["label"] for row in csv.DictReader(io.StringIO(file.read_text(encoding="utf-8-sig")))]
    assert labels == [f"'{label}" if label[0] in "=-" else label for label in expected]
    report = rlle.teach(file)
    expected = {"images": 5, "corrected": 0, "unknown": 2, "new_classes": ["-new, u1", "</script> new"]}
    assert report["taught"].items() >= expected.items()
    assert not report["unreadable"]


@pytest.mark.slow
def test_five_hundred_images(page):
    page.open(write_page(500), WIDE)
    page.js("arguments[0].scrollIntoView()", card(page, 491))
    settle(page)
    page.press("u" * 10)
    page.reload()
    page.press("1")
    assert page.find("#count").text == "11 of 500"
    assert saved(page) == {1: "field"} | dict.fromkeys(range(491, 501), "unknown")
