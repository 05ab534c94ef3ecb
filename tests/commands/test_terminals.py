"""The real command on bad terminals: one that cannot spell a name, sends no text, or goes away."""

import fcntl
import io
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

from picca_tui.dashboard.terminal import InputReader
from tests.support.simulated import Simulation

PATIENCE_SECONDS = 60
HANG_UP = None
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
    """(exit code, lines without escape codes). `typed` holds (text to wait for, keys to press, or HANG_UP).

    It is not the command's controlling terminal, so hanging up sends no signal.
    """
    descriptor, other_end = pty.openpty()
    terminal = io.FileIO(descriptor, "r+")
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
            while select.select([terminal], [], [], PATIENCE_SECONDS)[0] and (more := terminal.read(65536)):
                shown += more.decode(encoding, "ignore")
                if typed and typed[0][0] in shown:
                    if (keys := typed.pop(0)[1]) is HANG_UP:
                        terminal.close()
                        break
                    terminal.write(keys)
        code = process.wait(PATIENCE_SECONDS)
    finally:
        process.kill()
        terminal.close()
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


NO_TEXT = {
    "a mouse report past column 95": b"\x1b[MC\x98\x30",
    "one whose numbers spell a UTF-8 letter": b"\x1b[MC\xc8\xa0",
    "one whose row is the key that quits": b"\x1b[MC\xe9q",
    "a Latin-1 key": b"\xe9",
    "half a letter, and bytes that begin none": b"\xe6\x97\xff\x80",
    "a key that no character has": b"\x1b[99999999u",
}


@pytest.mark.parametrize("noise", NO_TEXT.values(), ids=NO_TEXT)
def test_input_that_is_no_text_presses_no_key_and_swallows_none(noise):
    reader = InputReader("utf-8")
    events = [event for byte in noise + "mé".encode() for event in reader.events(bytes([byte]))]
    assert [event.character for event in events] == ["m", "é"]


def test_a_latin_1_terminal_s_keys_are_its_letters():
    assert [event.character for event in InputReader("latin-1").events(b"\xe9")] == ["é"]


def test_the_dashboard_outlives_input_that_is_no_text(picca):
    typed = [("Accuracy", b"".join(NO_TEXT.values()) + b"a"), ("PICCA_ASCII=1", b"q")]
    code, lines = picca("attach", "日本-0", encoding="utf-8", typed=typed)
    assert (code, "PICCA_ASCII=1" in "".join(lines), "Traceback" in "".join(lines)) == (0, True, False)


def test_the_dashboard_ends_with_its_terminal_even_while_it_draws(picca):
    typed = [("Accuracy", b"mgto" * 10), ("", HANG_UP)]
    assert picca("attach", "日本-0", encoding="utf-8", typed=typed)[0] == 0


CRASH = """
from picca_tui import cli
from picca_tui.dashboard.app import PiccaApp
from picca_tui.dashboard.terminal import InputReader

def fail(*_):
    raise ValueError("a fault")

{broken} = fail
cli.main()
"""


@pytest.mark.parametrize("broken", ["InputReader.events", "PiccaApp.action_toggle_ascii"])
def test_a_crash_of_the_input_thread_or_of_the_app_exits_1(broken, picca, tmp_path):
    script = CRASH.format(broken=broken)
    code, lines = on_terminal("-c", script, "attach", "日本-0", cwd=tmp_path, typed=[("Accuracy", b"a")])
    assert (code, any("ValueError: a fault" in line for line in lines)) == (1, True)
