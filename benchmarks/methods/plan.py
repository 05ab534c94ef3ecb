"""What is compared, on which data and with which settings."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

RIVALS = ("rail", "lada", "keeplora")
Overrides = tuple[str, ...]


class Stream(NamedTuple):
    profile: str
    overrides: Overrides = ()
    tasks: Sequence[str] = ()
    """Instead of the profile's."""


SPECIALIST = ("plantvillage", "steel")
SHORT = ("dtd", "eurosat", "flowers", "mnist", *SPECIALIST)
STREAMS = {
    "order I": Stream("xtail"),
    "order II": Stream("xtail-order2"),
    "tuning": Stream("xtail", ("benchmark.split=val",), SHORT),
    "short": Stream("xtail", (), SHORT),
    "depth": Stream("xtail", ("benchmark.split=val", "evaluation.every=2"), ("eurosat", "steel")),
}
EVERY_RUN = ("benchmark.missing=skip", "monitor.enabled=false", "cache.training=true", "cache.disk_gb=50")
# What a CPU can afford: the last blocks alone, and images that pass the frozen ones only once.
ECONOMY = ("train.precision=bf16", "lora.blocks=1", "train.augment=false")

SEARCHES: dict[str, list[Overrides]] = {
    "rail": [(), ("head.ridge=0.03",)],
    "lada": [
        (),
        ("train.learning_rate=0.004",),
        ("method.alpha=3",),
        ("train.learning_rate=0.004", "method.alpha=3"),
        ("train.learning_rate=0.012",),
    ],
    "keeplora": [
        (),
        ("train.learning_rate=0.01",),
        ("train.learning_rate=0.01", "train.earlier_negatives=true"),
        ("train.learning_rate=0.05",),
    ],
}
"""The first is the published recipe."""
CHOSEN: dict[str, Overrides] = {}
"""The best of each search, by the mean of Average and Last."""


class Data(NamedTuple):
    root: Path
    held_out: Path | None = None
    specialist: Path | None = None

    def overrides(self, stream: Stream) -> list[str]:
        """Those that name this machine's folders."""
        found = [f"benchmark.root={self.root}"]
        if stream.tasks:
            found.append(f"benchmark.tasks=[{', '.join(map(self._entry, stream.tasks))}]")
        if self.held_out and "benchmark.split=val" not in stream.overrides:
            found.append(f"benchmark.holdout=[{_at(self.held_out.name, self.held_out)}]")
        return found

    def _entry(self, task: str) -> str:
        if task not in SPECIALIST:
            return f'{{name="{task}"}}'
        if self.specialist is None:
            raise SystemExit(f"this needs --specialist, a folder that holds {' and '.join(SPECIALIST)}")
        return _at(task, self.specialist / task)


def _at(name: str, path: Path) -> str:
    return f"{{name={json.dumps(name)}, path={json.dumps(str(path), ensure_ascii=False)}}}"
