import sys

import pytest

from picca_tui.cli import main
from tests.support.commands import Result
from tests.support.forked import forking


@pytest.fixture
def picca(monkeypatch, capfd, tmp_path):
    """Calls the command in this process, from `tmp_path`. Its engines and jobs are forked."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["picca-tui", *map(str, arguments)])
        with forking(), pytest.raises(SystemExit) as ended:
            main()
        return Result(ended.value.code, *capfd.readouterr())

    return call
