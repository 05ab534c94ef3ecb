"""The real command on a terminal that cannot spell its users' names."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from tests.support.simulated import Simulation

PATIENCE_SECONDS = 60
TASKS = ("日本", "café")
SPELT = r"\u65e5\u672c"
BARS = """
from types import SimpleNamespace
from picca_engine.contract import events
from picca_engine.contract.state import RunState
from picca_tui.headless.lineup import QueuedRun
from picca_tui.headless.progress import open_reporter
from picca_tui.output import never_fail_to_spell

never_fail_to_spell()
name, state = "\\u65e5\\u672c" * 30, RunState()
state.apply(events.Phase(name=name, done=1, total=2))
entry = QueuedRun(SimpleNamespace(label=name))
run, reader = SimpleNamespace(path="here"), SimpleNamespace(state=state)
engine = SimpleNamespace(environment={}, resumed=False, exited=False, run=run, reader=reader)
with open_reporter([entry]) as reporter:
    reporter.started(entry, engine)
    reporter.advanced(entry, engine, [])
"""


def on_terminal(*arguments, cwd, encoding="latin-1", typed=()):
    """(exit code, lines without escape codes). `typed` holds (text to wait for, keys to press)."""
    terminal, other_end = pty.openpty()
    fcntl.ioctl(other_end, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    process = subprocess.Popen(
        [sys.executable, *arguments],
        **dict.fromkeys(("stdin", "stdout", "stderr"), other_end),
        env=os.environ | {"PYTHONIOENCODING": encoding, "TERM": "xterm", "COLUMNS": "80", "LINES": "24"},
        cwd=cwd,
    )
    os.close(other_end)
    shown, typed = "", list(typed)
    try:
        with suppress(OSError):  # The other end has closed.
            while select.select([terminal], [], [], PATIENCE_SECONDS)[0] and (
                more := os.read(terminal, 65536)
            ):
                shown += more.decode(encoding)
                if typed and typed[0][0] in shown:
                    os.write(terminal, typed.pop(0)[1])
        code = process.wait(10)
    finally:
        process.kill()
        os.close(terminal)
    return code, re.sub(r"\x1b\[[0-9;?<>$]*[A-Za-z]", "", shown).splitlines()


@pytest.fixture
def picca(tmp_path):
    for seed in (0, 1):
        Simulation(TASKS, steps=2, seed=seed).record(tmp_path / "logs", f"日本-{seed}")
    return lambda *arguments, **more: on_terminal("-m", "picca_tui", *arguments, cwd=tmp_path, **more)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("runs", 0),
        ("compare --format markdown", 0),
        ("compare --format csv", 0),
        ("resume 日本-0 --headless", 0),
        ("stop 日本-0", 0),
        ("attach 日本", 2),
    ],
)
def test_a_name_that_latin_1_lacks_is_spelt_out(picca, arguments, expected):
    code, lines = picca(*arguments.split())
    assert code == expected, lines
    assert any(SPELT in line for line in lines)


@pytest.mark.parametrize(
    ("encoding", "sign", "name"), [("latin-1", "±", "café"), ("ascii", "+-", r"caf\xe9")]
)
def test_a_table_keeps_its_columns_and_what_the_terminal_can_show(picca, encoding, sign, name):
    code, lines = picca("compare", encoding=encoding)
    assert code == 0, lines
    rows = [line for line in lines if line.startswith((f"task.{SPELT}", f"task.{name}", "holdout.kept"))]
    assert len(rows) == 3
    assert len({row.index(sign) for row in rows}) == 1


def test_a_progress_bar_stays_on_its_line(tmp_path):
    code, lines = on_terminal("-c", BARS, cwd=tmp_path)
    assert code == 0, lines
    bars = [line for line in lines if SPELT in line and "started" not in line]
    assert bars
    assert max(map(len, bars)) <= 80


def test_the_dashboard_draws_in_ascii_whatever_is_pressed(picca):
    code, lines = picca("attach", "日本-0", typed=[("Accuracy", b"a"), ("stays ASCII", b"q")])
    assert code == 0, lines[-20:]
    assert any("caf?" in line for line in lines)
    assert f"{SPELT}-0 finished." in "".join(lines)
