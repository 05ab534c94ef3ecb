"""What watching costs. From the project's root: python -m benchmarks.viewer [PART...]

The real command runs on a pseudo-terminal, and every byte that it sends there is counted.
Only `training` has a real engine; the other parts watch simulated events.
"""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean, median, stdev

import psutil

from picca_engine.contract.launching import start_engine
from picca_engine.contract.new_run import create_run
from tests.support.recorded import append_events
from tests.support.simulated import Simulation, write_snapshot

PATIENCE_SECONDS = 300
REPEATS = 5
STEPS_A_SECOND = 35
WATCH_SECONDS = 20
TRAINING_PAIRS = 20
TEN_TASKS = [f"task-{number}" for number in range(10)]


class Viewer:
    def __init__(self, arguments: tuple[object, ...], size: tuple[int, int]) -> None:
        self.terminal, far_end = pty.openpty()
        fcntl.ioctl(far_end, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))
        # Without compiled modules every start would be like the first after installing.
        unwanted = ("PYTHONDONTWRITEBYTECODE", "NO_COLOR", "COLORTERM", "COLUMNS", "LINES")
        environment = {name: value for name, value in os.environ.items() if name not in unwanted}
        self.began = time.monotonic()
        self.output = bytearray()
        self.process = psutil.Popen(
            [sys.executable, "-m", "picca_tui", *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), far_end),
            env=environment | {"TERM": "tmux-256color", "LC_ALL": "C.UTF-8"},
            start_new_session=True,
        )
        os.close(far_end)

    def read_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([self.terminal], [], [], left)[0]:
                self.output += os.read(self.terminal, 65536)

    def wait_for(self, text: str) -> tuple[float, float]:
        """Returns (seconds since the command, seconds of CPU) when the text has been drawn."""
        while text.encode() not in self.output:
            if time.monotonic() - self.began > PATIENCE_SECONDS:
                raise TimeoutError(f"{text!r} was never drawn")
            self.read_for(0.005)
        return time.monotonic() - self.began, cpu_seconds(self.process)

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


@contextmanager
def viewing(*arguments: object, size: tuple[int, int] = (160, 48)) -> Iterator[Viewer]:
    viewer = Viewer(arguments, size)
    try:
        yield viewer
    finally:
        viewer.process.kill()
        viewer.process.wait()
        os.close(viewer.terminal)


def time_to_draw(label: str, text: str, *arguments: object) -> None:
    """Prints the median time of several starts, after one that compiles modules and fills the disk cache."""
    times = []
    for _ in range(REPEATS + 1):
        with viewing(*arguments) as viewer:
            times.append(viewer.wait_for(text))
    wall, cpu = (median(column) for column in zip(*times[1:], strict=True))
    print(f"{label}: {wall:.2f} s, {cpu:.2f} s of CPU")


def paint(folder: Path) -> None:
    run = Simulation(TEN_TASKS, steps=500, every=50).record(folder / "logs", "short")
    write_snapshot(run)
    time_to_draw("first paint, attach", "Subspace drift", "attach", run.path)
    time_to_draw("first paint, home", "finished", "--logs", folder / "logs")


def million(folder: Path) -> None:
    run = Simulation(TEN_TASKS, steps=100_000, every=200).record(folder / "logs", "long", until=999_000)
    with run.events_file.open("rb") as lines:
        print(f"{sum(1 for _ in lines):,} events, {run.events_file.stat().st_size / 1e6:.0f} MB")
    newest = "99000/100000"
    time_to_draw("first paint, without a snapshot", "reading the run", "attach", run.path)
    with viewing("attach", run.path) as viewer:
        wall, cpu = viewer.wait_for(newest)
        print(f"  current state: {wall:.0f} s, {cpu:.0f} s of CPU, {viewer.peak_megabytes():.0f} MB at most")
    write_snapshot(run)
    time_to_draw("current state, with the engine's snapshot", newest, "attach", run.path)
    with viewing("attach", run.path) as viewer:
        viewer.wait_for(newest)
        os.write(viewer.terminal, b"{{{[[[mgt")
        viewer.read_for(5)
        print(f"  after replay and every page: {viewer.peak_megabytes():.0f} MB at most")


def watching(folder: Path) -> None:
    """Prints what watching costs while events arrive as from a fast GPU, with an estimate every 50 steps."""
    cases = [(10, (80, 24), "o"), (50, (200, 50), "o"), *((10, (200, 50), page) for page in "omgt")]
    for number, (tasks, size, page) in enumerate(cases):
        simulation = Simulation([f"task-{task}" for task in range(tasks)], steps=500, every=50)
        step = 500 * tasks // 2
        run = simulation.record(folder / "logs", f"live-{number}", until=step)
        write_snapshot(run)
        with run.liveness.held(), viewing("attach", run.path, size=size) as viewer:
            viewer.wait_for("running")
            os.write(viewer.terminal, page.encode())
            viewer.read_for(3)
            began, used, sent = time.monotonic(), cpu_seconds(viewer.process), len(viewer.output)
            for _ in range(5 * WATCH_SECONDS):
                for _ in range(STEPS_A_SECOND // 5):
                    append_events(run, *simulation.events_of_step(step := step + 1))
                run.liveness.beat()
                viewer.read_for(0.2)
            seconds = time.monotonic() - began
            share = (cpu_seconds(viewer.process) - used) / seconds
            rate = (len(viewer.output) - sent) / seconds
        print(
            f"{tasks} tasks, {size[0]}x{size[1]}, page {page}: {share:.1%} of a core, {rate / 1e3:.1f} kB/s"
        )


def training(folder: Path) -> None:
    """Prints an engine's pace while its viewer runs and is suspended by turns, so both meet one load."""
    from tests.support.tiny import write_tiny_profile

    run = create_run(write_tiny_profile(folder), ["train.steps=1000000"], folder / "logs")
    engine = start_engine(run, detach=False)
    reader = run.reader()
    ratios: dict[str, list[float]] = {"second": [], "second of the engine's CPU": []}

    def pace(viewer: Viewer, number: signal.Signals) -> tuple[float, float]:
        viewer.process.send_signal(number)
        viewer.read_for(0.5)
        step, began, used = reader.catch_up().step, time.monotonic(), cpu_seconds(psutil.Process(engine.pid))
        viewer.read_for(3)
        steps = reader.catch_up().step - step
        return steps / (time.monotonic() - began), steps / (cpu_seconds(psutil.Process(engine.pid)) - used)

    try:
        with viewing("attach", run.path) as viewer:
            while reader.catch_up().step < 50:
                if engine.poll() is not None:
                    raise subprocess.CalledProcessError(engine.returncode, "\n".join(run.log_tail(20)))
                viewer.read_for(0.5)
            for _ in range(TRAINING_PAIRS):
                alone, watched = pace(viewer, signal.SIGSTOP), pace(viewer, signal.SIGCONT)
                for pairs, without, with_viewer in zip(ratios.values(), alone, watched, strict=True):
                    pairs.append(with_viewer / without)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(engine.pid, signal.SIGKILL)
        engine.wait()
    for unit, pairs in ratios.items():
        error = stdev(pairs) / len(pairs) ** 0.5
        print(f"steps a {unit}, watched / unwatched: {fmean(pairs):.3f} ± {error:.3f} (standard error)")


PARTS: dict[str, Callable[[Path], None]] = {
    part.__name__: part for part in (paint, million, watching, training)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"{', '.join(unknown)}: no such part; use {', '.join(PARTS)}")
    for name in sys.argv[1:] or PARTS:
        print(f"== {name} ({os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f})", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))
