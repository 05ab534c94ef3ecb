"""Dresses Textual's own widgets in our palette, and keeps the whole screen to ASCII when asked."""

from rich.cells import cell_len
from rich.color import Color as RichColor
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter
from textual.theme import BUILTIN_THEMES
from textual.theme import Theme as TextualTheme

from picca_tui.drawing.palette import Palette
from picca_tui.view_options import Theme

STAND_INS = {
    "-": "─━–▔▁",
    "|": "│┃▏▕▎▊▌▐",
    "+": "╭╮╰╯┌┐└┘┏┓┗┛",
    "#": "█▓■",
    ":": "┊▒",
    ".": "…░·",
    "*": "●•",
    ">": "▶›",
    "<": "◀",
    "v": "▼↓",
    "^": "▲↑",
    " ": "°",
    "~": "±",
    "e": "≈",
    "'": "†",
}
TO_ASCII = {ord(glyph): stand_in for stand_in, glyphs in STAND_INS.items() for glyph in glyphs}


def to_ascii(text: str) -> str:
    """Replaces all but ASCII by stand-ins of the same width, so that columns stay aligned."""
    return "".join(glyph if glyph.isascii() else "?" * cell_len(glyph) for glyph in text.translate(TO_ASCII))


class AsciiFilter(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            part if part.text.isascii() else Segment(to_ascii(part.text), part.style) for part in segments
        ]


def textual_theme(palette: Palette) -> TextualTheme:
    def css(ink: str) -> str:
        colour = palette.colour(ink)
        return f"ansi_{colour}" if palette.named_colours else RichColor.parse(colour).get_truecolor().hex

    dark = palette.theme is not Theme.LIGHT
    return TextualTheme(
        name=f"picca-{palette.theme}",
        dark=dark,
        ansi=palette.named_colours,
        primary=css("accent"),
        secondary=css("muted"),
        accent=css("accent"),
        warning=css("warn"),
        error=css("bad"),
        success=css("good"),
        foreground=css("text"),
        background=css("paper"),
        surface=css("paper"),
        panel=css("paper"),
        variables=BUILTIN_THEMES["ansi-dark" if dark else "ansi-light"].variables
        | {"border-blurred": css("faint")},
    )
