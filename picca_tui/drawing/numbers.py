"""Numbers as people read them."""

from collections.abc import Sequence

from picca_tui.drawing.lines import Line

MISSING = "–"
SAMPLE_MARK = "~"
"""It stands before a score on a live sample."""
ESTIMATE_MARK = "≈"
"""It stands before a score that was estimated with no image."""
ESTIMATE_KEY = f"{ESTIMATE_MARK} estimated: images gone"


def score(value: float | None, mark: str = "") -> str:
    if value is None:
        return MISSING
    return mark + (f"{value:z.1f}" if abs(value) < 1e4 else compact(value))


def interval(low: float, high: float) -> str:
    return f"[{low:z.0f}, {high:z.0f}]"


def compact(value: float | None) -> str:
    """Writes a number of any size with three significant figures."""
    if value is None:
        return MISSING
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if 0.9995 * size <= abs(value) < 999.5 * size:
            return f"{value / size:.3g}{unit}"
    return f"{value:z.3g}" if value == 0 or 0.001 <= abs(value) < 1e3 else f"{value:.0e}".replace("e-0", "e-")


def quantity(value: float | None, unit: str) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}{unit}" if 100 <= abs(value) < 1e6 else f"{score(value)}{unit}"


def duration(seconds: float) -> str:
    whole = int(min(max(seconds, 0), 1e9))
    for unit, size, small_unit, small in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        if whole >= size:
            return f"{whole // size}{unit}{whole % size // small:02}{small_unit}"
    return f"{whole}s"


def loss_of_points(lost: float | None, mark: str = "") -> Line:
    """Writes a loss or a gain with an arrow, so that colour is never needed."""
    if lost is None:
        return []
    if abs(lost) < 0.05:
        return [(score(0, mark), "muted")]
    if lost < 0:
        return [(f"▲ {score(-lost, mark)}", "good")]
    return [(f"▼ {score(lost, mark)}", "bad bold" if lost >= 5 else "warn" if lost >= 1 else "")]


def percentile(values: Sequence[float], share: float) -> float | None:
    return sorted(values)[round(share * (len(values) - 1))] if values else None
