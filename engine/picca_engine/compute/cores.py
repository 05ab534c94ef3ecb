"""How much of the host a run may use. Needs no torch."""

import os


def usable_cores() -> int:
    """Under Slurm or taskset that is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
