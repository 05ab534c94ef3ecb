import sys

import pytest

from picca_engine.data.stream import load_stream
from picca_engine.errors import InputError
from picca_engine.settings.loading import load_profile
from tests.support.engine import new_run, resume
from tests.support.tiny import write_tiny_profile


def test_the_demo_names_its_extra(monkeypatch, tmp_path):
    monkeypatch.setenv("PICCA_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "skimage", None)
    with pytest.raises(InputError, match=r'pip install "\.\[demo\]"'):
        load_stream(load_profile("demo").benchmark)


def test_the_mirror_names_its_extra_before_anything_is_trained(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    run = new_run(write_tiny_profile(tmp_path), "logging.tensorboard=true")
    assert resume(run) == 2
    assert 'pip install ".[tensorboard]"' in run.summary()["message"]
