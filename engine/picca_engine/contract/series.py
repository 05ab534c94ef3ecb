"""A curve over training steps that stays small however long the run is."""

from dataclasses import dataclass, field

MOST_BUCKETS = 1024


@dataclass(slots=True)
class Bucket:
    """Neighbouring points, of which `step` is the last. Extremes survive thinning."""

    step: int
    low: float
    high: float
    total: float
    count: int = 1

    @property
    def mean(self) -> float:
        return self.total / self.count

    def absorb(self, later: "Bucket") -> "Bucket":
        self.step = later.step
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        self.total += later.total
        self.count += later.count
        return self


@dataclass(slots=True)
class Series:
    buckets: list[Bucket] = field(default_factory=list)
    width: int = 1

    def add(self, step: int, value: float | None) -> None:
        if value is None:
            return
        point = Bucket(step, value, value, value)
        if self.buckets and self.buckets[-1].count < self.width:
            self.buckets[-1].absorb(point)
            return
        if len(self.buckets) == MOST_BUCKETS:
            self.buckets = [a.absorb(b) for a, b in zip(self.buckets[::2], self.buckets[1::2], strict=True)]
            self.width *= 2
        self.buckets.append(point)

    def until(self, step: int) -> "Series":
        return Series([bucket for bucket in self.buckets if bucket.step <= step], self.width)
