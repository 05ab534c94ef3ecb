"""Which panels make up each page of a run, and where they go at each size of terminal."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

from textual.geometry import Region

from picca_engine.contract.state import RunState
from picca_tui.dashboard.panels import accuracy, breakdown, geometry, matrix, texts
from picca_tui.dashboard.panels.steps import gauge, gauges_of, losses, speed_figures, step_spread, step_time
from picca_tui.dashboard.watched_run import WatchedRun
from picca_tui.dashboard.widgets import Tile, columns, rows, top_and_rest
from picca_tui.drawing.lines import Drawing, Room

LEAST_CHART_HEIGHT, LEAST_CURVES_HEIGHT = 6, 9
WIDE = 140
# The size is in cells. News changes most of a panel, and the large ones would fill a slow link.
LARGE_PANEL = 600
LARGE_PANEL_SECONDS = 2.0
StatePainter = Callable[[RunState, Room], Drawing]


def post_mortem_above(watched: WatchedRun, area: Region) -> tuple[Tile, Region]:
    """Returns the tile that says why the run died, and the room that is left below that."""
    most = area.height if area.height < 16 else min(area.height // 2 + 2, 18)
    why = texts.post_mortem(watched, Room(area.width - 4, most - 2))
    region, rest = top_and_rest(area, min(len(why.head) + len(why.lines) + 2, most))
    stamp = (watched.run.path, watched.log_stamp, watched.status, watched.now.last_time)
    return Tile("why", region, partial(texts.post_mortem, watched), stamp), rest


@dataclass(frozen=True)
class Pages:
    """A run's pages, each a method from an area to its tiles."""

    watched: WatchedRun
    view: matrix.MatrixView
    wanted: str
    chosen: int | None = None
    """The set under the overview's cursor, or that of the breakdown."""
    row: int | None = None
    """The breakdown's row of the matrix; None for the present."""

    def _of_scores(self, name: str, region: Region, painter: StatePainter) -> Tile:
        return self._tile(name, region, painter, self.watched.scores_stamp)

    def _of_steps(self, name: str, region: Region, painter: StatePainter) -> Tile:
        return self._tile(name, region, painter, self.watched.steps_stamp)

    def _tile(self, name: str, region: Region, painter: StatePainter, stamp: Hashable) -> Tile:
        if region.area > LARGE_PANEL:
            stamp = self.watched.paced(stamp, LARGE_PANEL_SECONDS)
        stamp = (stamp, self.view, self.chosen)
        return Tile(name, region, lambda room: painter(self.watched.shown, room), stamp)

    def overview(self, area: Region) -> list[Tile]:
        watched = self.watched
        tiles = []
        if watched.status in ("failed", "crashed") and not watched.moment:
            why, area = post_mortem_above(watched, area)
            tiles.append(why)
        steps_height = max(6, area.height * 3 // 10) if area.height >= 17 else 0
        upper, lower = top_and_rest(area, area.height - steps_height)
        # The merged model's scores take two further columns.
        share = 60 if watched.shown.has_head else 54
        left, right = columns(upper, *((share, 100 - share) if area.width < 100 else (1, 1)))
        losses_at, step_at = columns(lower, left.width, right.width)
        wanted = accuracy.table_height(watched.shown)
        if wanted > left.height and area.width >= WIDE and lower.height:
            # A long table takes the whole left side.
            left, right = columns(area, 2, 3)
            right, lower = top_and_rest(right, upper.height)
            losses_at, step_at = columns(lower, 3, 2)
        if wanted + LEAST_CURVES_HEIGHT <= left.height:
            table_at, curves_at = top_and_rest(left, wanted)
        else:
            # The curves go last, so they take the geometry's room.
            table_at = left
            curves_at, right = top_and_rest(right, max(right.height * 3 // 5, LEAST_CURVES_HEIGHT))
            if right.height < LEAST_CHART_HEIGHT:
                curves_at, right = top_and_rest(curves_at.union(right), curves_at.height + right.height)
        if right.height >= 2 * LEAST_CHART_HEIGHT:
            spectrum_at, drift_at = rows(right, 1, 1.1)
        else:
            spectrum_at, drift_at = columns(right, int(right.width >= 60), 1)
        training = watched.status == "running" or watched.moment is not None
        scores = partial(accuracy.accuracy_table, training=training, chosen=self.chosen)
        return [
            *tiles,
            self._of_scores("accuracy", table_at, scores),
            self._of_scores("curves", curves_at, accuracy.accuracy_curves),
            self._of_scores("spectrum", spectrum_at, geometry.spectrum_change),
            self._of_scores("drift", drift_at, geometry.subspace_drift),
            self._of_steps("loss", losses_at, losses),
            self._of_steps("step", step_at, step_time),
        ]

    def matrix(self, area: Region) -> list[Tile]:
        rest, metrics_at = top_and_rest(area, area.height - 4)
        count = len(self.watched.shown.tasks)
        # With room for two maps, the second shows what the first does not.
        across = 2 if rest.width >= 2 * (20 + max(7 * count, 40)) else 1
        _, height = matrix.cell_size(count, Room(rest.width // across - 4, rest.height - 2))
        needed = height * (count + 1) + 3
        has_curves = needed + LEAST_CHART_HEIGHT <= rest.height
        map_at, curves_at = top_and_rest(rest, needed if has_curves else rest.height)
        metrics_at, curves_at = top_and_rest(curves_at.union(metrics_at), 4)
        other = replace(self.view, values=None if self.view.values == matrix.CHANGE else matrix.CHANGE)
        maps = zip(("matrix", "change"), columns(map_at, *[1] * across), (self.view, other), strict=False)
        return [
            *(self._of_scores(name, at, partial(matrix.heat_map, view=view)) for name, at, view in maps),
            self._of_scores("metrics", metrics_at, partial(matrix.matrix_metrics, view=self.view)),
            self._of_scores("curves", curves_at, accuracy.accuracy_curves),
        ]

    def breakdown(self, area: Region) -> list[Tile]:
        why = partial(breakdown.why, self.watched, self.chosen or 0, self.row)
        why_at, classes_at = top_and_rest(area, len(why(Room(area.width - 4, 1)).lines) + 2)
        classes = partial(breakdown.by_class, self.watched, self.chosen or 0, self.row, self.wanted)
        stamp = (self.watched.scores_stamp, self.chosen, self.row, self.wanted)
        return [Tile("classes", classes_at, classes, stamp), Tile("reason", why_at, why, stamp)]

    def geometry(self, area: Region) -> list[Tile]:
        sources: list[geometry.Source] = ["probe"]
        if any(drift.certificate for drift in self.watched.now.drifts[-1:]):
            sources.append("certificate")
        *bands, lower = rows(area, *[1] * len(sources), 1.1)
        painters = {
            "spectrum": geometry.spectrum,
            "change": geometry.spectrum_change,
            "angles": geometry.principal_angles,
        }
        lower_painters = {"drift": geometry.subspace_drift, "cost": geometry.drift_against_loss}
        lower_regions = columns(lower, 1, 1)
        if geometry.checks_of(self.watched.now):
            lower_painters["estimates"] = geometry.estimate_against_measurement
            lower_regions = columns(lower, *((22, 33, 25) if area.width < 100 else (1, 1, 1)))
        return [
            *(
                self._of_scores(f"{source}-{name}", region, partial(painter, source=source))
                for source, band in zip(sources, bands, strict=True)
                for (name, painter), region in zip(painters.items(), columns(band, 1, 1, 1), strict=True)
            ),
            *map(self._of_scores, lower_painters, lower_regions, lower_painters.values()),
        ]

    def speed(self, area: Region) -> list[Tile]:
        gauges = gauges_of(self.watched.shown) or ["host_memory_gb"]
        figures_at, rest = top_and_rest(area, 6 if len(gauges) > 1 and area.width < 110 else 4)
        upper, lower = rows(rest, 4 if len(gauges) > 1 else 7, 3)
        step_at, spread_at = columns(upper, 3, 2)
        gauges = gauges[: max(area.width // 26, 1)]
        return [
            self._of_steps("step", step_at, step_time),
            self._of_steps("spread", spread_at, step_spread),
            *(
                self._of_steps(name, region, partial(gauge, name=name))
                for name, region in zip(gauges, columns(lower, *[1] * len(gauges)), strict=True)
            ),
            self._of_steps("speed", figures_at, speed_figures),
        ]

    def log(self, area: Region) -> list[Tile]:
        watched = self.watched
        # A run that goes well writes next to nothing to its log.
        height = min(max(len(watched.log()) + 2, 5), area.height * 2 // 3)
        log_at, events_at = columns(area, 1, 1) if area.width >= WIDE else top_and_rest(area, height)
        log_stamp = (watched.log_stamp, self.wanted, watched.moment)
        return [
            Tile("log", log_at, partial(texts.engine_log, watched, wanted=self.wanted), log_stamp),
            Tile("events", events_at, partial(texts.milestones, watched, wanted=self.wanted)),
        ]

    def config(self, area: Region) -> list[Tile]:
        painter = partial(texts.resolved_profile, self.watched, wanted=self.wanted)
        return [Tile("profile", area, painter, (self.wanted, self.watched.status))]
