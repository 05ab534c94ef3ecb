"""The tables on X-TAIL, of which docs/results.md shows some. Each trains the runs that it needs."""

from collections.abc import Callable, Iterator
from statistics import fmean

from benchmarks.methods import plan
from benchmarks.methods.measures import among_learned
from benchmarks.methods.plan import Trials
from benchmarks.tables import Runs, markdown, spread
from benchmarks.trials import Figures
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
    by_method = {row.method + row.remark: trials.runs(stream, row) for row in trials.rows(stream)}
    return by_method | {MERGED: [merged(run) for run in by_method["picca"]]}


def _label(method: str) -> str:
    name, comma, rest = method.partition(",")
    return f"`{name}`{comma}{rest}" + " †" * bool(kept_features(name))


def _comparison(trials: Trials, stream: str) -> str:
    is_partial = plan.MEASURES.get(stream) is among_learned and not trials.whole
    columns = SCORES | (AMONG_LEARNED if is_partial else {})
    columns |= HELD_OUT if trials.data.held_out else {}
    departures = {row.method + row.remark: row.departures for row in trials.rows(stream)}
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
    columns = SCORES | AMONG_LEARNED | (HELD_OUT if trials.data.held_out else {})
    rows = [
        [model, _label(row.method), *(spread(trials.runs(model, row), key) for key in columns)]
        for model in plan.MODELS
        for row in (plan.CHEAP_LORA, plan.RAIL, plan.PICCA)
    ]
    return markdown(["Model", "Method", *columns.values()], rows, words=2)


def depth(trials: Trials) -> str:
    rows = []
    for blocks, overrides in plan.DEPTHS.items():
        run = trials.run("order I", "picca", overrides)
        rows.append([blocks, spread([run], "last_learned"), *(spread([merged(run)], key) for key in SCORES)])
    titles = (f"Merged {title}" for title in SCORES.values())
    return markdown(["Blocks", *AMONG_LEARNED.values(), *titles], rows)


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
    runs["`lora`"] = trials.runs("parts", plan.CHEAP_LORA)[0]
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
        [
            probe,
            *(
                spread([trials.runs(stream, plan.CHEAP_LORA)[0]["drift"]], *column)
                for column in digits.items()
            ),
        ]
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
