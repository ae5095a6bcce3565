"""The confusion plot."""

import logging

import pytest
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

from rlle.reports.fonts import make_legible
from rlle.reports.page.confusion import confusion_plot


def scattered(names):
    """Each class has nine images right, and one taken for each of the next two classes."""
    return {name: {name: 9, names[at - 1]: 1, names[at - 2]: 1} for at, name in enumerate(names)}


def drawn(names):
    axes = Figure().subplots()
    confusion_plot(scattered(names)).draw(axes)
    return axes


def row_names(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


@pytest.mark.parametrize("classes", [3, 30, 200])
def test_every_mistake_is_in_the_plot(classes):
    cells = [int(text.get_text()) for text in drawn([f"class {number}" for number in range(classes)]).texts]
    assert sum(count for count in cells if count != 9) == 2 * classes


def test_long_names_are_whole():
    names = [f"{'Organic-' * 6}{middle}{'-Juice' * 6}" for middle in ("Apple", "Pear", "Plum")]
    assert ["".join(name.split()) for name in row_names(drawn(names))] == [f"{n}{at}" for at, n in enumerate(names, 1)]


def test_an_svg_keeps_japanese_as_text():
    assert "りんご" in confusion_plot(scattered(["りんご", "梨", "plum"])).save("svg").decode()


def test_a_png_takes_letters_from_another_font_and_spells_out_those_that_none_has(monkeypatch, caplog):
    bundled = [font for font in fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(fontManager, "ttflist", bundled)
    axes = drawn(["\N{CIRCLED LATIN CAPITAL LETTER A}", "梨", "plum"])
    with caplog.at_level(logging.WARNING, "rlle"):
        make_legible(axes.figure, "png")
    axes.figure.draw_without_rendering()
    assert row_names(axes) == ["\N{CIRCLED LATIN CAPITAL LETTER A}", "\\u68a8", "plum"]
    assert "STIXGeneral" in axes.get_yticklabels()[0].get_fontfamily()
    assert "No installed font has 梨" in caplog.text
