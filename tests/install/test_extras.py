import sys
from pathlib import Path

import pillow_heif
import pytest

from picca_engine.data.stream import load_stream
from picca_engine.errors import InputError
from picca_engine.jobs import predict
from picca_engine.settings.loading import load_profile
from tests.formats.samples import unpack, write_inputs
from tests.support.datasets import load, noise, refusal, write_class_folders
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


def test_a_heic_image_names_its_extra_and_is_never_skipped(monkeypatch, tmp_path):
    photo = write_class_folders(tmp_path / "task", each=20) / "cat/phone.jpg"
    pillow_heif.encode("RGB", (16, 16), noise("phone").tobytes(), photo)
    assert load(tmp_path / "task").skipped == []
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert f"{photo}: a HEIC image" in (message := refusal(tmp_path / "task")) and '".[heic]"' in message
    write_inputs(tmp_path)
    run = unpack(Path(__file__).parents[1] / "formats/e756f79/finished", tmp_path)
    with pytest.raises(InputError, match=r'phone\.jpg: .*pip install "\.\[heic\]"'):
        predict.main(str(run), [str(photo)], None, None, 1, None, "cpu", True)
