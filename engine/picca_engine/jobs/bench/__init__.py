"""The work of `picca-tui bench`. Figures go to stdout, progress to stderr."""

import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from picca_engine.errors import ExitCode, PiccaError, printable
from picca_engine.jobs.bench.settings import bench_profile


def main(
    overrides: list[str], rounds: int | None, classes: int | None, images: int | None, as_json: bool
) -> int:
    with tempfile.TemporaryDirectory(prefix="picca-bench-") as scratch, redirect_stdout(sys.stderr):
        profile, stated = bench_profile(overrides, Path(scratch))
        # Generated images do not belong in the user's cache.
        os.environ["PICCA_CACHE"] = str(Path(scratch, "cache"))
        _progress("loading torch", 0, 0)
        import torch

        from picca_engine.devices.choosing import choose_placement
        from picca_engine.jobs.bench.timings import time_all
        from picca_engine.jobs.bench.workload import make_workload

        workload = make_workload(
            profile, stated, choose_placement(profile.train), Path(scratch), classes, images
        )
        try:
            figures = time_all(workload, rounds, _progress, _warn)
        except torch.OutOfMemoryError:
            raise PiccaError(
                f"out of memory at batch {workload.profile.train.batch_size}, with two models on the device; "
                "add --set train.batch_size=16, or --set train.gradient_checkpointing=true"
            ) from None
    print(json.dumps(figures, allow_nan=False) if as_json else report(figures))
    return ExitCode.DONE


def _progress(what: str, done: int, total: int) -> None:
    # Rounds are counted; a download's many small steps are not.
    if total <= 100 or not done:
        count = f": {done + 1} of {total}" if 1 < total <= 100 else ""
        print(f"{printable(what)}{count}", file=sys.stderr, flush=True)


def _warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


CONTENDERS = {
    "plain": "plain LoRA (baseline)",
    "lora": "our lora",
    "picca": "picca",
    "picca_augmented": "picca, augmented",
}
PARTS = {
    "image_forward": "image tower, forward",
    "text_forward": "text tower, forward",
    "losses": "losses and geometry",
    "backward": "backward pass",
    "optimiser": "optimiser",
    "other": "batch and running state",
    "cached": "share of cached passes",
}
BASELINES = """\
Baselines
  step        peft LoRA on the same layers, whole towers, prompts as the tokenizer pads them
  geometry    the same losses by eigh and SVD under autograd, at every step
  evaluation  decodes and encodes every image and prompt each time, adapters unmerged
Both sides start from the same pixels or files, and what we cache is charged to the work that it serves:
  an image's pass to {steps_per_cached_image:.3g} steps, a text's to {steps_per_cached_text:,}, \
and a test set's to {evaluations_per_cache} evaluations"""


def report(figures: dict[str, Any]) -> str:
    manner = "with CUDA graphs" if figures["cuda_graphs"] else "eager"
    heading = (
        f"{printable(figures['model'])} on {figures['device']}, {manner}: "
        f"batch {figures['batch_size']}, {figures['classes']} classes, "
        f"{figures['anchors_per_step']} anchors\n"
        f"Medians of {figures['rounds']} alternating rounds, by {figures['clock']}; "
        f"CPU threads: {figures['threads']}"
    )
    tables = [_steps(figures), _parts(figures), _speedups(figures)]
    return "\n\n".join([heading, *tables, BASELINES.format(**figures)])


def _steps(figures: dict[str, Any]) -> str:
    lines = [f"{'Step':26}{'ms':>10}{'peak memory':>14}{'of matmul peak':>17}"]
    lines += [
        f"  {label:24}{figures['step_ms'][name]:10,.1f}{figures['peak_memory_gb'][name]:11.2f} GB"
        f"{figures['matmul_peak_share'][name]:17.0%}"
        for name, label in CONTENDERS.items()
    ]
    lines += [
        f"  The device's matmul peak measures {figures['matmul_peak_tflops']:.3g} TFLOP/s.",
        f"  picca takes {figures['step_ratio']:.2f}× the baseline's time, and "
        f"{figures['step_ratio_augmented']:.2f}× with augmentation.",
        f"  It takes {figures['step_ratio_own_lora']:.2f}× our own lora's time: the price of protection.",
    ]
    return "\n".join(lines)


def _parts(figures: dict[str, Any]) -> str:
    parts = figures["step_parts_ms"]
    lines = [f"{'Within a picca step':26}{'mean ms':>10}{'share':>14}"]
    lines += [
        f"  {label:24}{parts[name]:10,.1f}{parts[name] / sum(parts.values()):14.0%}"
        for name, label in PARTS.items()
    ]
    return "\n".join(lines)


def _speedups(figures: dict[str, Any]) -> str:
    lines = [f"{'':26}{'ms':>10}{'baseline ms':>14}{'speed-up':>17}"]
    for race, label in (("geometry", "Geometry, a step"), ("evaluation", "Evaluation")):
        times = figures[f"{race}_ms"]
        lines.append(
            f"{label:26}{times['picca']:10,.1f}{times['plain']:14,.1f}{figures[f'{race}_speedup']:16.2f}×"
        )
    for part, count in (("images", figures["test_images"]), ("prompts", figures["classes"])):
        lines.append(f"  {f'its {count:,} {part}':48}{figures[f'evaluation_speedup_{part}']:16.2f}×")
    lines.append(
        f"  Our geometry includes a refresh of {figures['geometry_ms']['refresh']:,.1f} ms "
        f"every {figures['refresh_every']} steps."
    )
    return "\n".join(lines)
