import shutil
from functools import cache, partial

import pytest

from picca_engine.contract.run_folder import RunFolder
from tests.resume.streams import STEPS, choosing, stop_after, write_stream
from tests.support.commands import completed
from tests.support.engine import new_run, train


@pytest.fixture(scope="session")
def stream(tmp_path_factory):
    """The profile of three tasks. Tests that change its data make their own."""
    return write_stream(tmp_path_factory.mktemp("stream"))


@pytest.fixture(scope="session")
def uninterrupted(stream):
    @cache
    def of(method, *overrides):
        return train(stream, *choosing(method, stream), *overrides)

    return of


@pytest.fixture(scope="session")
def _stopped(stream):
    return stop_after(STEPS + 2, new_run(stream, *choosing("picca", stream), "checkpoint.every_seconds=0"))


@pytest.fixture
def stopped(_stopped, tmp_path):
    """A copy of a `picca` run that has saved at every step, stopped two steps into its second task."""
    return RunFolder(shutil.copytree(_stopped.path, tmp_path / "moved run"))


@pytest.fixture
def picca(tmp_path):
    return partial(completed, cwd=tmp_path)
