"""Shares GPUs and CPU threads among the runs of a batch."""

import os
from collections.abc import Sequence

import psutil

from picca_engine.contract.new_run import PlannedRun
from picca_engine.errors import InputError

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
        """The environment of an engine, or None while there is no room for it."""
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
        """Numbers count among the visible GPUs, so a job never leaves those that a scheduler gave it."""
        if VISIBLE in os.environ:
            names = [
                name.strip() for name in os.environ[VISIBLE].split(",") if name.strip() not in ("", "-1")
            ]
            reason = f"{VISIBLE}={os.environ[VISIBLE]} leaves {len(names)}"
        elif count := installed_gpus():
            names, reason = [str(number) for number in range(count)], f"this machine has {count}"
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
    import pynvml

    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 0


def _threads() -> int:
    """What one run would use on its own."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    if given.isdecimal():
        return int(given)
    # It knows a container's quota, but takes long to import.
    import joblib

    return int(min(psutil.cpu_count(logical=False) or os.cpu_count() or 1, joblib.cpu_count()))
