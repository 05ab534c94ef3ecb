"""How the full-screen app looks, and the options that say so. It does not import Textual, which is slow."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer

SLOWEST_REFRESH, FASTEST_REFRESH = 0.1, 10.0


class Theme(StrEnum):
    DARK = "dark"
    LIGHT = "light"
    TERMINAL = "terminal"


@dataclass(frozen=True)
class ViewOptions:
    ascii: bool = False
    theme: Theme = Theme.DARK
    refresh: float = 1.0
    """The paints in a second."""


def _within_range(rate: float) -> float:
    # Typer's own range check lets NaN through.
    if not SLOWEST_REFRESH <= rate <= FASTEST_REFRESH:
        raise typer.BadParameter(f"it is {rate:g}; use {SLOWEST_REFRESH:g} to {FASTEST_REFRESH:g}")
    return rate


def _option(name: str, help: str, **more: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"PICCA_{name.upper()}", help=help, **more)


AsciiOption = Annotated[bool, _option("ascii", "Draw with ASCII only.")]
ThemeOption = Annotated[
    Theme,
    _option("theme", "`terminal` keeps the terminal's own background and 16 colours.", case_sensitive=False),
]
RefreshOption = Annotated[
    float,
    _option("refresh", "Paints a second; lower it on a slow link.", metavar="HZ", callback=_within_range),
]
