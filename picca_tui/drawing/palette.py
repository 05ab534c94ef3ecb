"""The inks, for each theme and depth of colour."""

from dataclasses import dataclass
from functools import cache

from rich.style import Style

from picca_tui.view_options import Theme

# Numbers are of the 256 standard colours, whose escape sequences are half as long as RGB's.
#                dark, light, 16 on dark, 16 on light
COLOURS = {
    "text": (252, 235, "white", "black"),
    "paper": (233, 231, "black", "bright_white"),
    "muted": (245, 242, "white", "bright_black"),
    "faint": (239, 250, "bright_black", "white"),
    "accent": (75, 26, "bright_cyan", "blue"),
    "good": (78, 28, "bright_green", "green"),
    "warn": (221, 130, "bright_yellow", "magenta"),
    "bad": (203, 160, "bright_red", "red"),
    "curve0": (75, 26, "bright_cyan", "blue"),
    "curve1": (215, 166, "bright_yellow", "red"),
    "curve2": (114, 28, "bright_green", "green"),
    "curve3": (176, 127, "bright_magenta", "magenta"),
    "curve4": (80, 30, "bright_blue", "cyan"),
    "curve5": (210, 94, "bright_red", "yellow"),
}
CURVE_INKS = 6
HEAT_LEVELS = 8
# Backgrounds from low to high, then the level from which text on them turns to the other shade.
RAMPS = {
    "heat": ((235, 17, 18, 24, 30, 36, 78, 150), 5, (255, 195, 153, 117, 75, 32, 25, 18), 5),
    "gain": ((235, 235, 22, 22, 28, 28, 71, 77), 6, (255, 255, 194, 194, 157, 114, 71, 28), 7),
    "loss": ((235, 235, 52, 52, 88, 124, 167, 203), 6, (255, 255, 224, 224, 217, 210, 167, 124), 6),
}
RAMPS_16 = {
    "heat": [""] * 2
    + ["bright_white on blue"] * 2
    + ["black on cyan"] * 2
    + ["black on green", "black on yellow"],
    "gain": [""] * 2 + ["green"] * 3 + ["black on green"] * 3,
    "loss": [""] * 2 + ["red"] * 3 + ["bright_white on red"] * 3,
}


def curve_ink(index: int) -> str:
    return f"curve{index % CURVE_INKS}"


@dataclass(frozen=True)
class Palette:
    theme: Theme = Theme.DARK
    sixteen: bool = False

    @property
    def named_colours(self) -> bool:
        return self.sixteen or self.theme is Theme.TERMINAL

    def colour(self, ink: str) -> str:
        if self.theme is Theme.TERMINAL:
            # The background is unknown, so only the colours that read on both kinds will do.
            neutral = ink in ("text", "paper", "muted", "faint")
            return "default" if neutral else str(COLOURS[ink][2]).removeprefix("bright_")
        colour = COLOURS[ink][2 * self.sixteen + (self.theme is Theme.LIGHT)]
        return colour if isinstance(colour, str) else f"color({colour})"

    def style(self, inks: str) -> Style:
        return _style(self, inks)


@cache
def _style(palette: Palette, inks: str) -> Style:
    base = f"{palette.colour('text')} on {palette.colour('paper')}"
    return Style.chain(*map(Style.parse, [base, *(_part(palette, ink) for ink in inks.split())]))


def _part(palette: Palette, ink: str) -> str:
    if ink in ("muted", "faint") and palette.theme is Theme.TERMINAL:
        return "dim"
    if ink in COLOURS:
        return palette.colour(ink)
    if ink == "key":
        return f"bold {palette.colour('accent')}"
    light = palette.theme is Theme.LIGHT
    if ink == "selected":
        return "reverse" if palette.named_colours else f"on color({254 if light else 237})"
    ramp, level = ink[:-1], ink[-1]
    if ramp not in RAMPS:
        return ink
    if palette.named_colours:
        return RAMPS_16[ramp][int(level)] or "none"
    backgrounds, turn = RAMPS[ramp][2:] if light else RAMPS[ramp][:2]
    return f"color({231 if (int(level) >= turn) == light else 16}) on color({backgrounds[int(level)]})"
