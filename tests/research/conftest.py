from functools import partial

import pytest

from tests.support.commands import completed


@pytest.fixture
def picca(tmp_path):
    return partial(completed, cwd=tmp_path)
