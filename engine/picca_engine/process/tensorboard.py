"""A run's events again, as TensorBoard's scalars, in `tensorboard/` of the run folder."""

import threading
from collections.abc import Mapping
from contextlib import suppress

from picca_engine.contract import events
from picca_engine.contract.event_reader import EventReader
from picca_engine.contract.metrics import Score
from picca_engine.contract.requirements import SERVING_KEYS, only_estimated
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.state import WITHOUT_HEAD, RunState
from picca_engine.contract.summary import drift_figures, summarise
from picca_engine.errors import InputError, import_extra
from picca_engine.stored import FORMAT

SUFFIX = f".picca-format-{FORMAT}"


class TensorBoardMirror:
    """Mirrors a run's events. Each engine writes it anew from events.jsonl, so it has no gap or repeat."""

    def __init__(self, run: RunFolder) -> None:
        import_extra("tensorboard", "tensorboard", "logging.tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        self._run = run
        self._is_closed = False
        self._state = RunState()
        self._lock = threading.Lock()
        folder = run.path / "tensorboard"
        try:
            folder.mkdir(exist_ok=True)
            for earlier in folder.glob(f"events.out.tfevents.*{SUFFIX}"):
                earlier.unlink()
            self._writer = SummaryWriter(str(folder), flush_secs=2, filename_suffix=SUFFIX)
        except OSError as error:
            raise InputError(
                f"{folder}: cannot be written: {error.strerror}; set logging.tensorboard to false"
            ) from None
        # The run goes on from its snapshot where the events are damaged, and the mirror has what is sound.
        with suppress(InputError):
            for event in EventReader(run.events_file).new_events():
                self._mirror(event)

    def on_event(self, event: events.Event) -> None:
        # A mirror that cannot be written must not cost the run; the next engine makes it whole.
        with self._lock, suppress(OSError):
            if not self._is_closed:
                self._is_closed = isinstance(event, events.End)
                self._mirror(event)
                if self._is_closed:
                    self._writer.close()

    def _mirror(self, event: events.Event) -> None:
        self._state.apply(event)
        for tag, value in self._scalars(event).items():
            if value is not None:
                self._writer.add_scalar(tag, value, getattr(event, "step", self._state.step), event.time)

    def _scalars(self, event: events.Event) -> dict[str, Score]:
        match event:
            case events.Step():
                timing = event.model_dump(include={"ms", "data_ms", "learning_rate", "task"})
                return (
                    _grouped("loss", event.losses)
                    | _grouped("figure", event.figures)
                    | _grouped("step", timing)
                )
            case events.Estimate():
                scalars = _grouped("estimate", self._by_task(event.scores) | event.holdout)
                scalars |= _with_intervals("no_image_estimate", event.estimated)
                scalars |= _with_intervals("no_image_estimate_without_head", event.estimated_without_head)
                merged = self._by_task(event.without_head) | event.holdout | event.holdout_without_head
                return scalars | _grouped("estimate_without_head", merged if event.without_head else {})
            case events.Evaluation():
                scalars = _grouped("score", self._by_task(event.scores)) | _grouped("holdout", event.holdout)
                if serving := event.serving:
                    scalars |= _grouped("serving", serving.model_dump(include={*SERVING_KEYS}))
                    scalars |= _grouped("calibration_error", serving.calibration_error_of)
                    scalars |= _grouped("refused", serving.refused_of)
                for name, scores in event.further.items():
                    scalars |= _grouped(name, self._by_task(scores))
                merged = event.holdout | event.holdout_without_head if WITHOUT_HEAD in event.further else {}
                return scalars | _grouped("holdout_without_head", merged)
            case events.Drift():
                certified = drift_figures(event.certificate) if event.certificate else {}
                return _grouped("drift", drift_figures(event)) | _grouped("certificate", certified)
            case events.System():
                return _grouped("system", event.model_dump(exclude={"type", "time", "step"}))
            case events.End(status="finished"):
                summary = summarise(self._state, self._run.path)
                return _grouped("metrics", summary["metrics"] | only_estimated(summary))
        return {}

    def _by_task(self, scores: list[Score]) -> dict[str, Score]:
        return dict(zip(self._state.tasks, scores, strict=False))


def _grouped(group: str, values: Mapping[str, Score]) -> dict[str, Score]:
    return {f"{group}/{name}": value for name, value in values.items()}


def _with_intervals(group: str, estimates: Mapping[str, events.EstimatedScore]) -> dict[str, Score]:
    return {
        f"{group}/{task}/{part}": getattr(estimate, part)
        for task, estimate in estimates.items()
        for part in ("score", "low", "high")
    }
