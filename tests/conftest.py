import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from picca_engine.host import cache_folder
from tests.support.sharing import GC_THRESHOLD, share_between_runs

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

# Tests run two at a time, and engines inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# onnxruntime would report to Microsoft, also through the proxies that tests set.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests' imports make a million lasting objects, which each full collection would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        if "open_clip" in sys.modules:
            share_between_runs()
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()


def pytest_unconfigure():
    """The hooks of torch's compiler would print errors at an exit with frozen objects."""
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def _own_cache_and_no_data_root(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PICCA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("PICCA_DATA", raising=False)
        yield


@pytest.fixture(autouse=True, scope="module")
def _no_cached_images_of_other_modules(_own_cache_and_no_data_root):
    """Every run looks at the origins of all entries. Those that have none, such as `bridge`'s, stay."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_folder, "_is_current", lambda _: False)
        cache_folder.prune()


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("PICCA_TEST_DATA"):
        pytest.skip("set PICCA_TEST_DATA to run the tests on real data")
    return Path(os.environ["PICCA_TEST_DATA"]).resolve()
