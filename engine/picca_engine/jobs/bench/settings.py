"""The profile that is timed: the defaults on random weights, under the user's `--set`. Needs no torch."""

from collections.abc import Sequence
from pathlib import Path

import tomli_w

from picca_engine.errors import InputError
from picca_engine.settings.loading import load_profile, stated_keys
from picca_engine.settings.profile import ModelSettings, Profile

# The first is not timed at all, and the others are what the benchmark itself varies.
FIXED = ("benchmark.", "method.name", "train.augment", "train.devices", "cache.")


def bench_profile(overrides: Sequence[str], folder: Path) -> tuple[Profile, frozenset[str]]:
    """Returns the profile to time, and the keys that the user has set."""
    file = folder / "bench.toml"
    file.touch()
    try:
        stated = stated_keys(file, overrides)
        if fixed := sorted(key for key in stated if key.startswith(FIXED)):
            raise InputError(f"--set {fixed[0]}: bench chooses that itself; leave it out")
        tasks = [{"name": "bench", "path": str(folder)}]
        file.write_text(tomli_w.dumps({"benchmark": {"protocol": "mtil", "tasks": tasks}}))
        profile = load_profile(file, overrides)
    except InputError as error:
        raise InputError(*(problem.replace(str(file), "bench") for problem in error.problems)) from None
    # Weights do not change the time, and an open_clip architecture needs no download without them.
    if "model.pretrained" not in stated and profile.model.pretrained == ModelSettings().pretrained:
        profile = changed(profile, model={"pretrained": "none"})
    return profile, stated


def changed(profile: Profile, **tables: dict[str, object]) -> Profile:
    return profile.model_copy(
        update={name: getattr(profile, name).model_copy(update=keys) for name, keys in tables.items()}
    )
