"""How much of the host a run may use. Needs no torch."""

import joblib


def usable_cores() -> int:
    """Under Slurm, taskset or a container's CPU quota, that is fewer than the machine has."""
    return int(joblib.cpu_count())
