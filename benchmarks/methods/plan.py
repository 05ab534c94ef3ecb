"""What is compared, on which data and with which settings."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.methods.measures import among_learned, divergence
from benchmarks.trials import Figures, Overrides, Stored, trial
from picca_engine.contract.run_folder import RunFolder
from picca_engine.settings.loading import find_profile
from picca_engine.settings.methods import PiccaSettings, switches


class Row(NamedTuple):
    """A line of a comparison."""

    method: str
    departures: Overrides = ()
    """Where it leaves its recipe."""
    seeds: int = 1
    needs_gpu: bool = False
    remark: str = ""


RAIL = Row("rail", ("head.ridge=0.03",))
# A CPU can take an image through most blocks only once.
CHEAP_LORA = Row("lora", ("lora.blocks=1", "train.learning_rate=0.001"))
CHEAP_LADA = Row("lada", ("train.augment=false",), remark=", no crops")
ZERO_SHOT, PICCA = Row("zero-shot"), Row("picca")
ON_WHOLE_SETS = [ZERO_SHOT, *(Row(name, seeds=3) for name in ("lora", "rail", "lada", "keeplora", "picca"))]
ON_A_SUBSET = {
    "order I": [
        ZERO_SHOT,
        Row("lora", needs_gpu=True),
        RAIL._replace(seeds=3),
        Row("lada", needs_gpu=True),
        CHEAP_LADA._replace(seeds=3),
        PICCA._replace(seeds=3),
    ],
    "order II": [RAIL, CHEAP_LADA, PICCA],
    "specialist": [ZERO_SHOT, RAIL, CHEAP_LADA, PICCA],
}


class Stream(NamedTuple):
    profile: str
    overrides: Overrides = ()
    tasks: Sequence[str] = ()
    """The tasks that replace the profile's."""
    holds_out: bool = True


SPECIALIST = ("plantvillage", "steel")
SMALL_SETS = Stream(
    "xtail", ("benchmark.split=val", "train.batch_size=32"), ("dtd", "eurosat", "mnist", *SPECIALIST)
)
SWITCHED_OFF = {
    switch.part: tuple(f"method.{key}=0" for key in keys) for switch, keys in switches(PiccaSettings).items()
}
NO_TERMS = ("method.lambda1=0", "method.lambda2=0", "method.lambda3=0")
NO_OTHERS = (*SWITCHED_OFF["score term"], "method.tether_text=0")
SHORT = ("dtd", "eurosat", "mnist")
MODELS = {
    "CLIP ViT-B/32": "ViT-B-32-quickgelu",
    "SigLIP 2 B/16": "transformers:google/siglip2-base-patch16-224",
}
STREAMS = {
    **{name: Stream("xtail", (f"model.name={model}",), SHORT) for name, model in MODELS.items()},
    "order I": Stream("xtail"),
    "order II": Stream("xtail-order2"),
    "large task": Stream("xtail", ("benchmark.split=val",), ("cars",)),
    "parts": SMALL_SETS,
    "tasks alone": SMALL_SETS._replace(holds_out=False),
    "specialist": Stream("xtail", (), SPECIALIST),
}
MEASURES: dict[str, Callable[[RunFolder], Figures]] = {
    **dict.fromkeys(("order I", "order II", *MODELS), among_learned),
    **dict.fromkeys(("parts", "large task"), divergence),
}
EVERY_RUN = ("benchmark.missing=skip", "monitor.enabled=false", "cache.training=true", "cache.disk_gb=50")
ECONOMY = ("train.precision=bf16",)

PARTS: dict[str, Overrides] = {
    "No spectral, subspace or prompt term": NO_TERMS,
    "No score term or distillation on anchors": NO_OTHERS,
    "None of those five": (*NO_TERMS, *NO_OTHERS),
    "No guard": SWITCHED_OFF["guard"],
    "No boundary": SWITCHED_OFF["boundary"],
    "No aiming": ("method.aim=false",),
    "No fresh adapters": SWITCHED_OFF["kept adapters"],
}
"""The losses that hold the base model's alignment overlap, so they are left out by groups."""
FOUR_TIMES = ("train.learning_rate=0.008",)
RATES: dict[str, Overrides] = {
    "The default": (),
    "Four times that": FOUR_TIMES,
    "The same with no brake": (*FOUR_TIMES, "method.brake=0"),
}
RATE_STREAMS = {
    "96 to 160": ("parts", list(RATES)),
    "3,136": ("large task", ["The default", "Four times that"]),
}
"""By the number of images in a task, a stream and the rates that it is run at."""
DEPTHS: dict[str, Overrides] = {
    "1, the default": (),
    "4": ("lora.blocks=4",),
    "12": ("lora.blocks=12",),
    "12, at half the rate": ("lora.blocks=12", "train.learning_rate=0.001"),
}


class Data(NamedTuple):
    root: Path
    held_out: Path | None = None
    """With class folders under test/, and under train/, which streams of validation splits score."""
    specialist: Path | None = None

    def overrides(self, stream: Stream) -> list[str]:
        """Returns the overrides that name local folders."""
        paths = [f"benchmark.root={self.root}"]
        if stream.tasks:
            paths.append(f"benchmark.tasks=[{', '.join(map(self._entry, stream.tasks))}]")
        if self.held_out and stream.holds_out:
            split = "train" if "benchmark.split=val" in stream.overrides else "test"
            paths.append(f"benchmark.holdout=[{_at(self.held_out.name, self.held_out / split)}]")
        return paths

    def _entry(self, task: str) -> str:
        if task not in SPECIALIST:
            return f'{{name="{task}"}}'
        if self.specialist is None:
            raise SystemExit(f"this needs --specialist, a folder that holds {' and '.join(SPECIALIST)}")
        return _at(task, self.specialist / task)


class Trials(NamedTuple):
    stored: Stored
    data: Data
    whole: bool = False
    """Whether the sets are the published benchmark's."""
    has_gpu: bool = True

    def rows(self, stream: str) -> list[Row]:
        rows = ON_WHOLE_SETS if self.whole else ON_A_SUBSET[stream]
        return [row for row in rows if self.has_gpu or not row.needs_gpu]

    def runs(self, stream: str, row: Row) -> list[Figures]:
        return [self.run(stream, row.method, row.departures, seed) for seed in range(row.seeds)]

    def run(self, stream: str, method: str, overrides: Overrides = (), seed: int = 0) -> Figures:
        chosen = STREAMS[stream]
        given = [
            *EVERY_RUN,
            *(() if self.whole else ECONOMY),
            *chosen.overrides,
            f"method.name={method}",
            *overrides,
        ]
        profile, paths = find_profile(chosen.profile), self.data.overrides(chosen)
        measure = MEASURES.get(stream, lambda _: {})
        return trial(self.stored, profile, given, seed, *paths, name=stream, measure=measure)


def _at(name: str, path: Path) -> str:
    return f"{{name={json.dumps(name)}, path={json.dumps(str(path), ensure_ascii=False)}}}"
