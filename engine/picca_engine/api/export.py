"""Writes an export's folder: its record and card here, and its tensors in `export_weights`."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
from safetensors import SafetensorError

from picca_engine.api.labels import class_names
from picca_engine.api.runs import PathName, read_run
from picca_engine.api.task_ends import TaskEnd, find_task_end
from picca_engine.contract.class_edits import without_emptied
from picca_engine.contract.events import IndexRecall
from picca_engine.contract.export_record import CARD_FILE, CERTIFICATE_FILE, RECORD_FILE, hash_files
from picca_engine.contract.metrics import forgetting, mean_of_known
from picca_engine.contract.requirements import refuse_if_missed, standing_verdicts
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import WITHOUT_HEAD, holdout_score
from picca_engine.data.task_records import read_task_records
from picca_engine.errors import InputError, PiccaError, some_of
from picca_engine.host.markdown import markdown_text
from picca_engine.protocols import METRICS, PROTOCOLS
from picca_engine.settings.methods import kept_features
from picca_engine.stored import write_json

SETTINGS = ("lora", "method", "head", "train")
ABOUT_A_SET = ("name", "kind", "classes", "words", "templates", "pixel_rule")
# In points of recall.
INDEX_TOLERANCE = 1.0
# From the first slash of an absolute path to its last.
_FOLDERS = re.compile(r"(?<![^\s:])/(?!/).*/")


def export(
    run: PathName, to: PathName, *, after: int | str | None = None, force: bool = False, onnx: bool = False
) -> dict[str, Any]:
    """Write a run's model to a new or empty folder. Returns what its export.json holds.

    `force` takes a run with a missed or unjudged requirement, and `onnx` adds files that need no torch.
    """
    if onnx and not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise InputError('--onnx needs onnx and onnxruntime; add them with: pip install ".[onnx]"')
    folder_of_run = read_run(run).folder
    task_end = find_task_end(folder_of_run, after)
    if not task_end.tasks:
        raise InputError(
            f"after is {after!r}, which is the base model; name a task that the run has finished"
        )
    # An inherited task's model is the parent's.
    judged = list({each.path: each for each in (folder_of_run, task_end.run)}.values())
    for judged_run in () if force else judged:
        refuse_if_missed(judged_run)
    with staged(Path(to).expanduser()) as folder:
        # Only now, so that a wrong run or folder is refused without the wait for torch.
        from picca_engine.api.export_weights import write_weights

        verdicts = [
            verdict.model_dump(exclude={"time"}) for each in judged for verdict in standing_verdicts(each)
        ]
        record = _describe(task_end) | write_weights(folder, task_end, onnx=onnx)
        record["verdicts"] = verdicts
        for key in ("base", "settings", "verdicts"):
            record[key] = _without_folders(record[key])
        record["results"]["caveats"] = _without_folders(record["results"]["caveats"])
        if certificate := task_end.file(CERTIFICATE_FILE):
            shutil.copyfile(certificate, folder / CERTIFICATE_FILE)
        record |= {"certificate": certificate is not None, "sha256": hash_files(folder)}
        (folder / CARD_FILE).write_text(model_card(record), encoding="utf-8")
        write_json(folder / RECORD_FILE, record)
    return record


def _describe(task_end: TaskEnd) -> dict[str, Any]:
    profile, parent = task_end.run.profile(), task_end.run.record().get("parent")
    return {
        "version": version("picca-tui"),
        "run": task_end.run.name,
        "method": profile.method.name.rpartition(":")[2],
        "kept_features": kept_features(profile.method.name),
        "parent": parent and Path(parent).name,
        "tasks": task_end.tasks,
        "classes": class_names(task_end.entries()),
        "sets": [
            {key: value for key, value in entry.to_json().items() if key in ABOUT_A_SET}
            for entry in read_task_records(task_end.run.path).values()
        ],
        "results": measured_results(task_end),
        "index": _index_recall(task_end.run.state(), len(task_end.tasks) - 1),
        "settings": {name: table for name, table in task_end.run.settings().items() if name in SETTINGS},
    }


def _without_folders(value: Any) -> Any:
    """An export is made to be published, so of a local path it keeps the last name."""
    if isinstance(value, dict):
        return {key: _without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_folders(inner) for inner in value]
    return _FOLDERS.sub("", value.rstrip("/")) if isinstance(value, str) else value


def measured_results(task_end: TaskEnd) -> dict[str, Any]:
    """`after` is the score of the model alone, as it is exported; `with_head` that with the head."""
    state, summary, row = task_end.run.state(), task_end.run.summary(), len(task_end.tasks) - 1
    has_head = summary["head"] is not None
    alone, blended = state.row(row, WITHOUT_HEAD if has_head else None), state.row(row)
    scores = [
        {
            "name": name,
            "role": "trained" if place <= row else "not trained yet",
            "before": summary["zero_shot"][place],
            "after": alone[place],
            "with_head": blended[place] if has_head else None,
        }
        for place, name in enumerate(summary["tasks"])
    ]
    scores += [
        {
            "name": name,
            "role": "held out",
            "before": holdout_score(state, -1, name),
            "after": holdout_score(state.without_head() or state, row, name),
            "with_head": holdout_score(state, row, name) if has_head else None,
        }
        for name in summary["holdout"]
    ]
    is_last = len(task_end.tasks) == len(summary["tasks"])
    return {
        **{key: summary[key] for key in ("protocol", "metric", "split", "gallery", "caveats", "no_accuracy")},
        "scores": scores,
        "serving": state.serving(row).model_dump(),
        "metrics": summary["metrics"] if is_last else None,
        "estimated": _estimates(state.without_head() or state, row),
        "estimated_with_head": _estimates(state, row) if has_head else None,
    }


def _estimates(state: RunState, row: int) -> dict[str, Any] | None:
    """Returns the estimates of the tasks that were not measured after `row`, or None if there are none."""
    scores = {
        state.tasks[index]: estimate.model_dump(exclude={"within"})
        for index, estimate in state.unmeasured(state.evaluations.get(row)).items()
    }
    lost = (
        forgetting(without_emptied(state, state.estimated_matrix())) if row == len(state.tasks) - 1 else None
    )
    return {"scores": scores, "forgetting": lost} if scores else None


def _index_recall(state: RunState, row: int) -> dict[str, Any]:
    """Returns each set's index recall, and the means over the sets that `diff` takes them over."""
    sets = state.evaluations[row].index if row in state.evaluations else {}
    # A gain on a continued run's new tasks would hide a loss on the earlier ones.
    names = [name for name in sets if not (state.inherited and name in state.tasks[state.inherited :])]
    means = {
        key: mean_of_known(getattr(sets[name], key) for name in names) for key in IndexRecall.model_fields
    }
    return means | {"mean_over": names, "sets": {name: recall.model_dump() for name, recall in sets.items()}}


def index_advice(record: dict[str, Any]) -> tuple[str, str]:
    """Returns what to do with an index of the earlier model's image embeddings, and the reason."""
    index = record["index"]
    if not record["reindex_images"]:
        return "Images need not be indexed again.", "The image tower's weights are the same, bit for bit."
    if not index["mean_over"]:
        scope = " on any earlier set" if index["sets"] else ""
        reason = "The image tower has changed, so index the images again, or measure with picca-tui diff."
        return f"A kept index was not measured{scope}.", reason
    old, kept, rebuilt = (index[key] for key in IndexRecall.model_fields)
    reason = (
        f"The index's mean recall on {some_of(index['mean_over'])} was {old:.1f}, "
        f"and is {kept:.1f} if it is kept and {rebuilt:.1f} if it is built again."
    )
    if old - kept <= INDEX_TOLERANCE:
        losses = {name: recall["old_on_old"] - recall["new_on_old"] for name, recall in index["sets"].items()}
        if losing := [name for name, loss in losses.items() if loss > INDEX_TOLERANCE]:
            reason += f" If kept, it loses over a point on {some_of(losing)}."
        return "The index can be kept.", reason
    if rebuilt - kept <= INDEX_TOLERANCE:
        return "The index loses recall, and building it again does not help.", reason
    return "Images should be indexed again.", reason


def model_card(record: dict[str, Any]) -> str:
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"text": markdown_text, "figure": _figure, "python": repr}
    template = files(__package__).joinpath("card.md.jinja").read_text(encoding="utf-8")
    rules = PROTOCOLS[record["results"]["protocol"]]
    card = environment.from_string(template)
    return card.render(record, rules=rules, metrics=METRICS, advice=index_advice(record)) + "\n"


def _figure(score: float | None) -> str:
    return "-" if score is None else f"{score:z.1f}"


STAGING = ".exporting-"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Files written to the yielded folder move into `folder` once all are whole."""
    made = not os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # What a killed export left behind is no reason to refuse.
        if present := sorted(path.name for path in folder.iterdir() if not path.name.startswith(STAGING)):
            raise InputError(
                f"{folder}: it holds {present[0]}, and nothing is written over; use a new folder"
            )
        staging = Path(tempfile.mkdtemp(prefix=STAGING, dir=folder))
    except OSError as error:
        raise InputError(f"{folder}: cannot be written to: {error.strerror}; use a new folder") from None
    try:
        yield staging
        _publish(staging, folder)
    except (OSError, SafetensorError) as error:
        raise PiccaError(f"{folder}: cannot be written ({error}); make room and export again") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if made:
            with suppress(OSError):
                folder.rmdir()


def _publish(staging: Path, folder: Path) -> None:
    # safetensors and onnx make files that only their owner can read, and a server seldom runs as that user.
    mode = (staging / "README.md").stat().st_mode
    for file in filter(Path.is_file, staging.rglob("*")):
        file.chmod(mode)
    for path in list(staging.iterdir()):
        path.rename(folder / path.name)
