"""The engines of a batch, which live no longer than this process, and their shares of GPUs and threads."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from picca_engine.contract.events import End, Event
from picca_engine.contract.launching import start_engine
from picca_engine.contract.new_run import PlannedRun
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.summary import Summary, summarise
from picca_engine.errors import ExitCode, InputError, PiccaError


class EngineProcess:
    def __init__(self, run: RunFolder, environment: Mapping[str, str]) -> None:
        self.run = run
        self.environment = dict(environment)
        self.reader = run.reader()
        self.resumed = self.reader.catch_up().start is not None
        # A resumed run's events still close with an earlier engine's End, so only a new one counts.
        self.end: End | None = None
        self.process = start_engine(run, detach=False, environment=environment)

    def poll(self) -> list[Event]:
        """Returns the events since the last call. Once `exited` is true, none are left."""
        if not self.exited and self.process.poll() is not None:
            # Loader workers and ranks may outlive their engine, holding its GPU and its lock.
            self.kill()
            self.ask_to_stop()
        events = list(self.reader.new_events())
        self.end = next((event for event in reversed(events) if isinstance(event, End)), self.end)
        return events

    @property
    def exited(self) -> bool:
        return self.process.returncode is not None

    def ask_to_stop(self) -> None:
        if self.process.stdin:
            self.process.stdin.close()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def summary(self) -> Summary:
        summary = summarise(self.reader.state, self.run.path)
        return summary if self.end else summary | {"status": "crashed", "message": self._cause_of_death()}

    def record_crash(self) -> None:
        """Stores a crash, or summary.json would say `running` and other hosts trust the last heartbeat."""
        with suppress(PiccaError, OSError), self.run.liveness.held_as_ended():
            self.run.write_summary(self.summary())

    def exit_code(self) -> ExitCode:
        if self.end is None:
            return ExitCode.FAILED
        if self.end.status == "failed":
            return ExitCode.BAD_INPUT if self.end.exit_code == ExitCode.BAD_INPUT else ExitCode.FAILED
        return ExitCode.DONE if self.end.status == "finished" else ExitCode.INTERRUPTED

    def _cause_of_death(self) -> str:
        code = self.process.returncode
        if code == -signal.SIGKILL:
            return "the engine was killed (SIGKILL); a system that runs out of memory does that too"
        if code < 0:
            return f"the engine was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"the engine exited with code {code} and no final event"


VISIBLE = "CUDA_VISIBLE_DEVICES"
Environment = dict[str, str]


class Slots:
    """Room for `jobs` runs on each of `devices`, or on the machine where no devices are given."""

    def __init__(self, plans: Sequence[PlannedRun], devices: Sequence[int] = (), jobs: int = 1) -> None:
        self.warnings: list[str] = []
        self.gpus = self._gpu_names(devices) if devices else []
        self.free = dict.fromkeys(self.gpus or [""], jobs)
        for plan in plans if devices else ():
            self._check(plan)
        narrowest = min((self._width(plan) for plan in plans), default=1)
        at_once = min(len(plans), len(self.free) * jobs // narrowest)
        self.shared = {"OMP_NUM_THREADS": str(max(1, _threads() // at_once))} if at_once > 1 else {}
        if devices and VISIBLE not in os.environ:
            # CUDA otherwise counts from the fastest card, and not as nvidia-smi does.
            self.shared["CUDA_DEVICE_ORDER"] = os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")

    def take(self, plan: PlannedRun) -> Environment | None:
        """Reserves room for an engine and returns its environment, or None while there is none."""
        chosen = sorted(self.free, key=lambda gpu: -self.free[gpu])[: self._width(plan)]
        if not all(self.free[gpu] for gpu in chosen):
            return None
        for gpu in chosen:
            self.free[gpu] -= 1
        return self.shared | ({VISIBLE: ",".join(chosen)} if self.gpus else {})

    def release(self, environment: Environment) -> None:
        for gpu in environment.get(VISIBLE, "").split(","):
            self.free[gpu] += 1

    def _width(self, plan: PlannedRun) -> int:
        return plan.profile.train.devices if self.gpus else 1

    def _gpu_names(self, devices: Sequence[int]) -> list[str]:
        """Returns the GPUs' names. Numbers count among the visible ones, so a job stays on those it has."""
        if VISIBLE in os.environ:
            names = [
                name for name in map(str.strip, os.environ[VISIBLE].split(",")) if name not in ("", "-1")
            ]
            reason = f"{VISIBLE}={os.environ[VISIBLE]} leaves {len(names)}"
        elif count := installed_gpus():
            names = list(map(str, range(count)))
            reason = f"this machine has {count}"
        else:
            self.warnings.append("--devices: no NVIDIA GPU was found, so the runs will use another device")
            return [str(device) for device in devices]
        if max(devices) >= len(names):
            way_out = f"use numbers from 0 to {len(names) - 1}" if names else "leave --devices out"
            raise InputError(f"--devices: there is no GPU {max(devices)}, as {reason}; {way_out}")
        return [names[device] for device in devices]

    def _check(self, plan: PlannedRun) -> None:
        train = plan.profile.train
        if train.device.startswith("cuda:") and train.device != "cuda:0":
            raise InputError(
                f"{plan.source}: train.device is {train.device!r}, but --devices chooses the GPU; "
                "add --set train.device=cuda"
            )
        if train.devices > len(self.gpus):
            raise InputError(
                f"{plan.source}: train.devices is {train.devices}, but --devices lists {len(self.gpus)}; "
                "list more GPUs"
            )
        warning = f"{plan.source}: train.device is {train.device!r}, so it will use no GPU of --devices"
        if train.device in ("cpu", "mps") and warning not in self.warnings:
            self.warnings.append(warning)


def installed_gpus() -> int:
    # NVIDIA's library takes long to import.
    from picca_engine.host.resources import visible_gpus

    return len(visible_gpus())


def _threads() -> int:
    """Returns the threads that one run would use if it were alone."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    if given.isdecimal():
        return int(given)
    # joblib knows a container's quota, but takes long to import.
    import joblib

    return int(min(psutil.cpu_count(logical=False) or os.cpu_count() or 1, joblib.cpu_count()))
