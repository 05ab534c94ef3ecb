"""How the full-screen app looks, and the command-line options that say so. No Textual here."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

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
    """Paints a second."""


def _within_range(rate: float) -> float:
    # Typer's own range check lets NaN through.
    if not SLOWEST_REFRESH <= rate <= FASTEST_REFRESH:
        raise typer.BadParameter(f"it is {rate:g}; use {SLOWEST_REFRESH:g} to {FASTEST_REFRESH:g}")
    return rate


_PANEL = "Display"
AsciiOption = Annotated[
    bool,
    typer.Option("--ascii", envvar="PICCA_ASCII", help="Draw with ASCII only.", rich_help_panel=_PANEL),
]
ThemeOption = Annotated[
    Theme,
    typer.Option(
        "--theme",
        envvar="PICCA_THEME",
        case_sensitive=False,
        help="`terminal` keeps the terminal's own background and 16 colours.",
        rich_help_panel=_PANEL,
    ),
]
RefreshOption = Annotated[
    float,
    typer.Option(
        "--refresh",
        envvar="PICCA_REFRESH",
        metavar="HZ",
        callback=_within_range,
        help="Paints a second; lower it on a slow link.",
        rich_help_panel=_PANEL,
    ),
]
"""Use as `ascii: AsciiOption = False, theme: ThemeOption = Theme.DARK, refresh: RefreshOption = 1.0`."""
