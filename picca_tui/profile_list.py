"""The profiles that the home screen offers: the user's own, then the shipped ones."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tomli

from picca_engine import limits
from picca_engine.settings.loading import shipped_profiles

OWN_PLACES = ("*.toml", "profiles/*.toml")


@dataclass(frozen=True)
class OfferedProfile:
    name: str
    """As it is typed after `picca-tui run`."""
    text: str
    shipped: bool


def offered_profiles() -> list[OfferedProfile]:
    shipped = shipped_profiles()
    own = [path for place in OWN_PLACES for path in sorted(Path().glob(place))]
    found = [
        OfferedProfile(str(path), _text(path), False)
        for path in own
        if path.resolve() not in shipped.values()
    ]
    found = [profile for profile in found if _is_profile(profile.text)]
    demo_first = sorted(shipped, key=lambda name: (name != "demo", name))
    return found + [OfferedProfile(name, _text(shipped[name]), True) for name in demo_first]


def _text(path: Path) -> str:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= limits.PROFILE_BYTES:
            return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def _is_profile(text: str) -> bool:
    """One with a typing error is offered too, so that the launch screen can point at the error."""
    try:
        return "benchmark" in tomli.loads(text)
    except (ValueError, RecursionError):
        return "[benchmark" in text
