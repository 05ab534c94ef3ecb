"""The tables on X-TAIL, of which docs/results.md shows some. Each trains the runs that it needs."""

from collections.abc import Callable, Iterator
from statistics import fmean

from benchmarks.methods import plan
from benchmarks.methods.plan import Trials
from benchmarks.tables import Runs, markdown, spread
from benchmarks.trials import SEEDS, Figures
from picca_engine.contract.zero_shot import PUBLISHED
from picca_engine.settings.methods import kept_features

SCORES = {"transfer": "Transfer", "average": "Average", "last": "Last", "forgetting": "Forgetting"}
HELD_OUT = {"holdout_change": "Held out, change"}
AMONG_LEARNED = {"last_learned": "Last, learned names"}
MERGED = "picca, merged model"
# Each figure's title and digits.
PART_COLUMNS = {
    "served_last": ("Last", 1),
    "transfer": ("Transfer", 1),
    "last": ("Merged Last", 1),
    "holdout_change": ("Held out, change", 1),
    "divergence": ("KL", 3),
    "image_angle": ("Image angle", 1),
}
RATE_COLUMNS = ("served_last", "last", "holdout_change", "divergence")
# The last row of the matrix in the README of LADA's repository.
LADAS_LAST = dict(
    zip(PUBLISHED["xtail"], (49.3, 93.7, 69.3, 86.9, 96.8, 86.9, 93.9, 93.6, 84.6, 76.0), strict=True)
)


def merged(run: Figures) -> Figures:
    """Returns the figures of a run's merged model."""
    figures = {key: run.get(f"{key}_without_head") for key in SCORES} | {"matrix": run["without_head"]}
    if held := run["holdout_without_head"]:
        figures["holdout_change"] = fmean(ends["after"] - ends["before"] for ends in held.values())
    return {key: value for key, value in run.items() if key not in AMONG_LEARNED} | figures


def compared(trials: Trials, stream: str) -> dict[str, Runs]:
    def runs(method: str) -> Runs:
        several = stream == "order I" and method not in (("zero-shot",) if trials.whole else plan.ONE_SEED)
        return [trials.run(stream, method, (), seed) for seed in (SEEDS if several else SEEDS[:1])]

    left_out = () if trials.whole else (*plan.NEEDS_GPU, *plan.LEFT_OUT.get(stream, ()))
    methods = [one for one in ("zero-shot", "lora", *plan.RIVALS, "picca") if one not in left_out]
    by_method = {method: runs(method) for method in methods}
    return by_method | {MERGED: [merged(run) for run in by_method["picca"]]}


def _label(method: str) -> str:
    name, comma, rest = method.partition(",")
    return f"`{name}`{comma}{rest}" + ", which keeps single images' features" * bool(kept_features(name))


def _comparison(trials: Trials, stream: str) -> str:
    columns = SCORES | (AMONG_LEARNED if stream in ("order I", "order II") and not trials.whole else {})
    columns |= HELD_OUT if trials.data.held_out else {}
    departures = {} if trials.whole else plan.DEPARTURES
    rows = [
        [
            _label(method),
            ", ".join(f"`{override}`" for override in departures.get(method, ())),
            str(len(runs)),
            *(spread(runs, key) for key in columns),
        ]
        for method, runs in compared(trials, stream).items()
    ]
    return markdown(["Method", "Departs from its recipe by", "Seeds", *columns.values()], rows, words=2)


def by_dataset(trials: Trials) -> str:
    runs = compared(trials, "order I")
    tasks = runs["picca"][0]["tasks"]
    quoted = {"zero-shot": PUBLISHED["xtail"], "lada": LADAS_LAST}

    def rows() -> Iterator[list[str]]:
        for method, seeds in runs.items():
            last = [dict(zip(tasks, run["matrix"][-1], strict=True)) for run in seeds]
            yield [_label(method), *(f"{fmean(run[task] for run in last):.1f}" for task in tasks)]
            if method in quoted:
                yield [
                    "*The same, quoted for the whole sets*",
                    *(f"*{quoted[method][t]:.1f}*" for t in tasks),
                ]

    return markdown(["Accuracy at the end", *tasks], rows())


def models(trials: Trials) -> str:
    columns = SCORES | (HELD_OUT if trials.data.held_out else {})
    rows = [
        [model, _label(method), *(spread([trials.run(model, method)], key) for key in columns)]
        for model in plan.MODELS
        for method in ("lora", "rail", "picca")
    ]
    return markdown(["Model", "Method", *columns.values()], rows, words=2)


def depth(trials: Trials) -> str:
    rows = []
    for blocks, overrides in plan.DEPTHS.items():
        run = trials.run("CLIP ViT-B/32", "picca", overrides)
        figures = [
            (run, "average"),
            (run, "last"),
            *((merged(run), key) for key in ("last", "forgetting", *HELD_OUT)),
        ]
        rows.append([blocks, *(spread([each], key) for each, key in figures), spread([run], "step_ms", 0)])
    return markdown(
        ["Blocks", "Average", "Last", "Merged Last", "Merged forgetting", *HELD_OUT.values(), "Step, ms"],
        rows,
    )


def rates(trials: Trials) -> str:
    rows = []
    for images, (stream, labels) in plan.RATE_STREAMS.items():
        for label in labels:
            runs = [_of_merged_model(trials.run(stream, "picca", plan.RATES[label]))]
            rows.append([images, label, *(spread(runs, key, PART_COLUMNS[key][1]) for key in RATE_COLUMNS)])
    return markdown(["Images a task", "Rate", *(PART_COLUMNS[key][0] for key in RATE_COLUMNS)], rows, words=2)


def _of_merged_model(run: Figures) -> Figures:
    """Returns the merged model's figures, with the served model's Last as `served_last`."""
    return (merged(run) if run["without_head"] else run) | run["drift"] | {"served_last": run["last"]}


def parts(trials: Trials) -> str:
    runs = {"`picca`": trials.run("parts", "picca")}
    runs |= {label: trials.run("parts", "picca", overrides) for label, overrides in plan.PARTS.items()}
    runs["`lora`"] = trials.run("parts", "lora")
    rows = [
        [label, *(spread([_of_merged_model(run)], key, digits) for key, (_, digits) in PART_COLUMNS.items())]
        for label, run in runs.items()
    ]
    return markdown(["", *(title for title, _ in PART_COLUMNS.values())], rows)


def drift(trials: Trials) -> str:
    """The dashboard's scale of what is much."""
    probes = {"A held-out set": "parts", "The tasks' own sets": "tasks alone"}
    digits = {"image_angle": 0, "text_angle": 0, "spectral": 2}
    rows = [
        [probe, *(spread([trials.run(stream, "lora")["drift"]], *column) for column in digits.items())]
        for probe, stream in probes.items()
    ]
    return markdown(["`lora`, probed on", "Image angle", "Text angle", "Spectral drift"], rows)


TABLES: dict[str, Callable[[Trials], str]] = {
    "main": lambda trials: _comparison(trials, "order I"),
    "order2": lambda trials: _comparison(trials, "order II"),
    "specialist": lambda trials: _comparison(trials, "specialist"),
    "datasets": by_dataset,
    "models": models,
    "depth": depth,
    "rates": rates,
    "parts": parts,
    "drift": drift,
}
