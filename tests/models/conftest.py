from functools import cache

import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from tests.support.engine import train
from tests.support.libraries import write_model
from tests.support.steps import quickly
from tests.support.tiny import write_tiny_profile


@pytest.fixture(scope="session")
def profile_of(tmp_path_factory):
    """Two tasks of digits for a kind of model, which lies in `base` beside the profile."""

    @cache
    def write(kind):
        folder = tmp_path_factory.mktemp(kind)
        model = write_model(kind, folder / "base")
        return write_tiny_profile(folder, ("low", "mid"), model=model, monitor={"enabled": False})

    return write


@pytest.fixture(scope="session")
def run_of(profile_of):
    """A finished run that tests share, and must not change."""

    @cache
    def run(kind, *overrides):
        is_default = not any(override.startswith("method.name=") for override in overrides)
        few_anchors = quickly(profile_of(kind)) if is_default else []
        return train(profile_of(kind), "train.steps=12", *few_anchors, *overrides)

    return run


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """In colour and not square, so that every step of the preprocessing matters."""
    folder = tmp_path_factory.mktemp("photos")
    Image.fromarray(load_sample_image("china.jpg")).resize((90, 60)).save(folder / "wide.png")
    Image.fromarray(load_sample_image("flower.jpg")).resize((45, 77)).save(folder / "tall.png")
    return sorted(folder.iterdir())
