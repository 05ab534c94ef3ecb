"""The work of `picca-tui bench`. Figures go to stdout, progress to stderr."""

import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from picca_engine.bench.report import report
from picca_engine.bench.settings import bench_profile
from picca_engine.contract.errors import ExitCode, PiccaError
from picca_engine.contract.text import printable


def main(
    overrides: list[str],
    rounds: int | None,
    classes: int | None,
    images: int | None,
    counts: bool,
    as_json: bool,
) -> int:
    with tempfile.TemporaryDirectory(prefix="picca-bench-") as scratch, redirect_stdout(sys.stderr):
        profile, stated = bench_profile(overrides, Path(scratch))
        # Generated images have no place in the user's cache.
        os.environ["PICCA_CACHE"] = str(Path(scratch, "cache"))
        _progress("loading torch", 0, 0)
        import torch

        from picca_engine.bench.counts import count_step
        from picca_engine.bench.races import run_races
        from picca_engine.bench.workload import make_workload
        from picca_engine.compute.placement import place

        workload = make_workload(profile, stated, place(profile.train), Path(scratch), classes, images)
        try:
            found = run_races(workload, rounds, _progress, _warn)
        except torch.OutOfMemoryError:
            raise PiccaError(
                f"out of memory at batch {workload.profile.train.batch_size}, with two models on the device; "
                "add --set train.batch_size=16, or --set train.gradient_checkpointing=true"
            ) from None
        if counts:
            found |= count_step(Path(scratch), _progress)
    print(json.dumps(found, allow_nan=False) if as_json else report(found))
    return ExitCode.DONE


def _progress(what: str, done: int, total: int) -> None:
    # Rounds are counted; a download's many small steps are not.
    if total <= 100 or not done:
        count = f": {done + 1} of {total}" if 1 < total <= 100 else ""
        print(f"{printable(what)}{count}", file=sys.stderr, flush=True)


def _warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr, flush=True)
