"""What run.json records of the process, the code and the base weights."""

import os
import platform
import socket
import time
from importlib.metadata import version

import psutil

from picca_engine.contract.method_code import code_version
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError
from picca_engine.settings.profile import Profile

LIBRARIES = (
    "picca-tui",
    "torch",
    "torchvision",
    "open_clip_torch",
    "peft",
    "timm",
    "transformers",
    "numpy",
    "pillow",
)


def record_process(run: RunFolder) -> None:
    """Records this process with its start time, by which `stop --force` tells it from a later one."""
    run.update_record(pid=os.getpid(), pid_started=psutil.Process().create_time(), host=socket.gethostname())


def record_code(run: RunFolder, profile: Profile, *, resumes: bool) -> str | None:
    """Records the code's and the libraries' versions. Returns a warning if the run was begun by others."""
    record = run.record()
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    now = {"code": code_version(profile, run.path), "versions": versions}
    before = {key: record.get(key) for key in now}
    if not resumes or before == now:
        run.update_record(**now)
        return None
    run.update_record(**now, earlier_code=[*record.get("earlier_code", []), before | {"until": time.time()}])
    earlier = {"code": before["code"], **(before["versions"] or {})}
    changes = [
        f"{name} {earlier.get(name)} is now {value}"
        for name, value in {"code": now["code"], **versions}.items()
        if earlier.get(name) != value
    ]
    return f"the code has changed since the last checkpoint ({'; '.join(changes)}), so results may differ"


def record_threads(run: RunFolder, *, resumes: bool) -> str | None:
    """Records the CPU threads. Returns a warning if they have changed, as they decide the order of sums."""
    import torch

    before, now = run.record().get("threads"), torch.get_num_threads()
    run.update_record(threads=now)
    if not resumes or before in (None, now):
        return None
    return f"it now has {now} CPU threads, not {before}, so results may differ in their rounding"


def require_same_weights(trained: RunFolder, weights_sha256: str) -> None:
    recorded = trained.record().get("weights_sha256")
    if recorded != weights_sha256:
        model = trained.profile().model
        hint = ", and train.seed, which random weights come from" if model.pretrained == "none" else ""
        raise InputError(
            f"{model.name} ({model.pretrained}): its weights are not those that {trained.path} was "
            f"trained on (SHA-256 {weights_sha256[:12]}, not {str(recorded)[:12]}); restore the weights{hint}"
        )
