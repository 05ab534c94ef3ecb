"""The alerts that a profile sets. Each is raised once for each subject, also across resumes."""

from collections.abc import Iterator

from picca_engine.contract import events
from picca_engine.contract.metrics import difference
from picca_engine.contract.settings import AlertSettings
from picca_engine.contract.summary import drift_figures
from picca_engine.training.controls import Controls

Finding = tuple[str, str, str]
"""(kind, subject, message)"""


class Alerts:
    def __init__(self, settings: AlertSettings, controls: Controls) -> None:
        self.settings, self.controls, self.state = settings, controls, controls.journal.state
        self._raised = {(alert.kind, alert.subject) for alert in self.state.alerts}

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.Evaluation() if self.state.start and event.row < self.state.start.inherited:
                # What the parent run forgot is no reason to stop this one.
                return
            case events.Evaluation() | events.Estimate():
                findings = [*self._forgetting(event), *self._holdout_loss(event)]
            case events.Drift():
                findings = list(self._drift(event))
            case _:
                return
        for finding in findings:
            self._raise(*finding)

    def on_silence(self, seconds: float) -> None:
        limit = self.settings.stalled_seconds
        if limit is not None and seconds > limit and not self.state.paused:
            self._raise("stalled", f"step {self.state.step}", f"nothing has moved for more than {limit:g} s")

    def _raise(self, kind: str, subject: str, message: str) -> None:
        if (kind, subject) not in self._raised:
            self._raised.add((kind, subject))
            self.controls.journal.write(
                events.Alert(step=self.state.step, kind=kind, subject=subject, message=message)
            )
            if self.settings.stop:
                self.controls.stop.set(f"an alert was raised: {message}")

    def _forgetting(self, event: events.Evaluation | events.Estimate) -> Iterator[Finding]:
        limit = self.settings.forgetting
        if limit is None:
            return
        for task, (name, now) in enumerate(zip(self.state.tasks, event.scores, strict=True)):
            if isinstance(event, events.Estimate):
                best = self.state.best_estimates.get(task)
            else:
                earlier = (self.state.row(row)[task] for row in range(task, event.row))
                best = max((score for score in earlier if score is not None), default=None)
            if (lost := difference(best, now)) is not None and lost > limit:
                yield "forgetting", name, f"{name} has lost {_points(lost, event)}; the limit is {limit:g}"

    def _holdout_loss(self, event: events.Evaluation | events.Estimate) -> Iterator[Finding]:
        limit, inherited = self.settings.holdout_loss, self.state.start.inherited if self.state.start else 0
        first: events.Evaluation | events.Estimate | None
        if isinstance(event, events.Estimate):
            first = next(iter(self.state.estimates), None)
        else:
            first = self.state.evaluations.get(inherited - 1)
        if limit is None or first is None:
            return
        for name, now in event.holdout.items():
            if (lost := difference(first.holdout.get(name), now)) is not None and lost > limit:
                yield (
                    "holdout_loss",
                    name,
                    f"held-out {name} has lost {_points(lost, event)}; the limit is {limit:g}",
                )

    def _drift(self, event: events.Drift) -> Iterator[Finding]:
        limit, figures = self.settings.drift, drift_figures(event)
        for tower in ("image", "text"):
            angle = figures[f"{tower}_angle"]
            if limit is not None and angle is not None and angle > limit:
                yield "drift", tower, f"the {tower} tower has turned {angle:.1f}°; the limit is {limit:g}°"


def _points(lost: float, event: events.Evaluation | events.Estimate) -> str:
    return f"{lost:.1f} points{' on its live sample' if isinstance(event, events.Estimate) else ''}"
