"""A run's events again, as TensorBoard's scalars, in `tensorboard/` of the run folder."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from picca_engine.contract import events
from picca_engine.contract.event_reader import EventReader
from picca_engine.contract.metrics import Score
from picca_engine.contract.run_folder import RunFolder
from picca_engine.contract.state import RunState
from picca_engine.contract.summary import drift_figures, summarise
from picca_engine.errors import InputError, import_extra
from picca_engine.stored import FORMAT

SUFFIX = f".picca-format-{FORMAT}"


class TensorBoardMirror:
    """Each engine writes it anew from events.jsonl, so it has no gap or repeat, however the last ended."""

    def __init__(self, run: RunFolder) -> None:
        import_extra("tensorboard", "tensorboard", "logging.tensorboard")
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._run, self._record = run, Event
        self._state, self._lock = RunState(), threading.Lock()
        folder = run.path / "tensorboard"
        try:
            folder.mkdir(exist_ok=True)
            for earlier in folder.glob(f"events.out.tfevents.*{SUFFIX}"):
                earlier.unlink()
            self._writer = RecordWriter(
                (folder / f"events.out.tfevents.{time.time():.3f}{SUFFIX}").open("wb")
            )
        except OSError as error:
            raise InputError(
                f"{folder}: cannot be written: {error.strerror}; set logging.tensorboard to false"
            ) from None
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        # The run goes on from its snapshot where the events are damaged, and the mirror has what is sound.
        with suppress(InputError):
            for event in EventReader(run.events_file).new_events():
                self._mirror(event)

    def on_event(self, event: events.Event) -> None:
        # A mirror that cannot be written must not cost the run; the next engine makes it whole.
        with self._lock, suppress(OSError):
            if self._writer.closed:
                return
            self._mirror(event)
            self._writer.flush()
            if isinstance(event, events.End):
                self._writer.close()

    def _mirror(self, event: events.Event) -> None:
        self._state.apply(event)
        record = self._record(wall_time=event.time, step=getattr(event, "step", self._state.step))
        for tag, value in self._scalars(event).items():
            if value is not None:
                record.summary.value.add(tag=tag, simple_value=value)
        if record.summary.value:
            self._writer.write(record.SerializeToString())

    def _scalars(self, event: events.Event) -> dict[str, Score]:
        match event:
            case events.Step():
                timing = event.model_dump(include={"ms", "data_ms", "learning_rate", "task"})
                return _grouped("loss", event.losses) | _grouped("step", timing)
            case events.Estimate():
                return _grouped("estimate", self._by_task(event.scores) | event.holdout)
            case events.Evaluation():
                scalars = _grouped("score", self._by_task(event.scores)) | _grouped("holdout", event.holdout)
                for name, scores in event.further.items():
                    scalars |= _grouped(name, self._by_task(scores))
                return scalars
            case events.Drift():
                return _grouped("drift", drift_figures(event))
            case events.System():
                return _grouped("system", event.model_dump(exclude={"type", "time", "step"}))
            case events.End(status="finished"):
                return _grouped("metrics", summarise(self._state, self._run.path)["metrics"])
        return {}

    def _by_task(self, scores: list[Score]) -> dict[str, Score]:
        return dict(zip(self._state.tasks, scores, strict=False))


def _grouped(group: str, values: Mapping[str, Score]) -> dict[str, Score]:
    return {f"{group}/{name}": value for name, value in values.items()}
