"""Names in scripts that matplotlib's own font lacks, such as Japanese. It would draw them as boxes."""

from contextlib import suppress

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from rlle.runtime.events import log

_OWN_FONT = "DejaVu Sans"


def make_legible(figure: Figure, kind: str) -> None:
    """An SVG leaves such text to its viewer. A PNG uses the installed fonts, or else spells out the code points."""
    texts = figure.findobj(Text)
    letters = {letter for text in texts for letter in text.get_text()} - {"\n"}
    lacking = letters - _letters_of(fontManager.findfont(_OWN_FONT), letters)
    if not lacking:
        return
    families, lacking = _fonts_for(lacking)
    for text in texts:
        text.set_fontfamily([_OWN_FONT, *families, "sans-serif"])
    if kind == "svg":
        mpl.rcParams["svg.fonttype"] = "none"
    elif lacking:
        log.warning("No installed font has %s, so a PNG spells such letters out. The SVG has them.", min(lacking))
        _spell_out(figure, lacking)


def _fonts_for(letters: set[str]) -> tuple[list[str], set[str]]:
    """Return the fonts that have some of the letters, and the letters that none has."""
    families = []
    for font in sorted(fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name)):
        # The Last Resort font has a box for every letter.
        if letters and font.style == "normal" and "lastresort" not in font.name.lower().replace(" ", ""):
            found = _letters_of(font.fname, letters)
            families += [font.name] if found else []
            letters = letters - found
    return families, letters


def _letters_of(file: str, letters: set[str]) -> set[str]:
    with suppress(OSError, RuntimeError):  # matplotlib's list may name a font that has since been removed.
        font = FT2Font(file)
        return {letter for letter in letters if font.get_char_index(ord(letter))}
    return set()


def _spell_out(figure: Figure, letters: set[str]) -> None:
    escapes = {ord(letter): ascii(letter)[1:-1] for letter in letters}
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        labels = [tick.label1.get_text() for tick in axis.get_major_ticks()]
        if letters.intersection("".join(labels)):  # Drawing renews a tick's text.
            axis.set_ticklabels([label.translate(escapes) for label in labels])
    for text in figure.findobj(Text):
        text.set_text(text.get_text().translate(escapes))
