import pytest

from tests.support.tiny import write_tiny_profile


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_profile(tmp_path_factory.mktemp("tiny"), tasks=("low",), method={"name": "lora"})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PICCA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
