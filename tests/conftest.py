import gc
import os
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

# Tests run two at a time, and engines inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    # Each full collection would walk the million objects that the libraries' imports have made.
    gc.freeze()
    # Building CLIP's tokenizer takes longer than loading a tiny model, and it has no state to leak.
    if factory := sys.modules.get("open_clip.factory"):
        factory.SimpleTokenizer = cache(factory.SimpleTokenizer)


@pytest.fixture(autouse=True, scope="session")
def _own_cache_and_no_data_root(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PICCA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("PICCA_DATA", raising=False)
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("PICCA_TEST_DATA"):
        pytest.skip("set PICCA_TEST_DATA to run the tests on real data")
    return Path(os.environ["PICCA_TEST_DATA"]).resolve()
