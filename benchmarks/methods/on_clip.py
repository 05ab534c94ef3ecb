"""Trains the runs on OpenAI's CLIP that figures.jsonl lacks, and rewrites their tables in docs/results.md.

PICCA_DATA=DIR python benchmarks/methods/on_clip.py
"""

from functools import partial

from compare import SCORES, Rows, heads, rewrite, scores, step_time
from plan import CLIP_LAST_BLOCK, CLIP_METHODS, STREAMS, WITH_HEAD, tested, tuned
from trials import Figures, Trial, Trials


def without_head(run: Figures) -> Figures:
    return run | {key: run.get(f"{key}_without_head", run[key]) for key in SCORES}


def methods(trials: Trials) -> Rows:
    rows = [["Stream", "Method", *SCORES.values(), "Step, ms"]]
    for stream in STREAMS:
        for method in CLIP_METHODS:
            # A head changes nothing in training, so one run of `picca` serves both tables.
            own = WITH_HEAD[method] if method == "picca" else tuned(trials, method)
            runs = [without_head(trials.figures(one)) for one in tested(stream, (*CLIP_LAST_BLOCK, *own))]
            rows.append([stream, f"`{method}`", *scores(runs), step_time(runs)])
    return rows


def all_blocks(trials: Trials) -> Rows:
    rows = [["Method", "Scores after each task", "Last", "Forgetting", "Held out", "Its change"]]
    for method in ("lora", "picca"):
        run = trials.figures(Trial("C", 0, (f"method.name={method}",)))
        matrix = " → ".join(
            ", ".join(f"{one:.1f}" for one in row if one is not None) for row in run["matrix"]
        )
        figures = [f"{run[key]:z.1f}" for key in ("last", "forgetting", "holdout")]
        rows.append([f"`{method}`", matrix, *figures, f"{run['holdout_change']:+z.1f}"])
    return rows


if __name__ == "__main__":
    with_head = partial(heads, model=CLIP_LAST_BLOCK)
    rewrite({"clip-methods": methods, "clip-heads": with_head, "clip-all": all_blocks})
