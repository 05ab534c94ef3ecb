"""What is compared, on which data and with which settings."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.methods.merged_model import measure
from benchmarks.trials import TETHERED, Figures, Stored, trial
from picca_engine.settings.loading import find_profile

RIVALS = ("rail", "lada", "keeplora")
# On a CPU. They are too far behind for seeds to change the ranking.
ONE_SEED = ("zero-shot", "lora", "keeplora")
LEFT_OUT = {"order II": ("lora", "keeplora"), "specialist": ("lora",)}
Overrides = tuple[str, ...]


class Stream(NamedTuple):
    profile: str
    overrides: Overrides = ()
    tasks: Sequence[str] = ()
    """Instead of the profile's."""
    holds_out: bool = True


SPECIALIST = ("plantvillage", "steel")
SMALL_SETS = Stream(
    "xtail", ("benchmark.split=val", "train.batch_size=32"), ("dtd", "eurosat", "mnist", *SPECIALIST)
)
NO_SPECTRAL, NO_SUBSPACE, NO_PROMPT = (("method.lambda1=0",), ("method.lambda2=0",), ("method.lambda3=0",))
NO_TERMS = (*NO_SPECTRAL, *NO_SUBSPACE, *NO_PROMPT)
NO_SCORE = ("method.score_image=0", "method.score_text=0")
NO_TETHER, IMAGE_TETHER = ("method.tether_text=0",), ("method.tether_image=1",)
WEAKER_SCORE = ("method.score_image=10", "method.score_text=3")
STREAMS = {
    "order I": Stream("xtail"),
    "order II": Stream("xtail-order2"),
    "tuning": Stream("xtail", ("benchmark.split=val",), ("dtd", "eurosat", "flowers", "mnist", *SPECIALIST)),
    "parts": SMALL_SETS,
    "tasks alone": SMALL_SETS._replace(holds_out=False),
    "sizes": SMALL_SETS,
    "specialist": Stream("xtail", (), SPECIALIST),
    "depth": Stream(
        "xtail",
        ("benchmark.split=val", "benchmark.protocol=incremental", "train.batch_size=16", *WEAKER_SCORE),
        ("eurosat", "steel"),
    ),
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
CHOSEN = {"rail": SEARCHES["rail"][1], "lada": SEARCHES["lada"][1], "keeplora": SEARCHES["keeplora"][2]}
"""The best of each search, by the mean of Average and Last."""


HOLDERS: dict[str, Overrides] = {
    "`picca`: the three terms, the score term and the anchors' tether": (),
    "The three terms and the score term": NO_TETHER,
    "The three terms": (*NO_SCORE, *NO_TETHER),
    "The spectral term": (*NO_SUBSPACE, *NO_PROMPT, *NO_SCORE, *NO_TETHER),
    "The subspace term": (*NO_SPECTRAL, *NO_PROMPT, *NO_SCORE, *NO_TETHER),
    "The score term": (*NO_TERMS, *NO_TETHER),
    "The tethers on anchors and images": (*NO_TERMS, *NO_SCORE, *IMAGE_TETHER),
    "None of these": (*NO_TERMS, *NO_SCORE, *NO_TETHER),
}
"""The parts that hold the base model's alignment overlap, so leaving one out would hide its worth."""
MAIN_HOLDERS = ("The three terms", "The score term", "The tethers on anchors and images", "None of these")
PAPERS_PROMPT_TERM = ("method.prompt_target=certificate", "method.lambda3=0.3", "method.perturbations=4")
PARTS: dict[str, Overrides] = {
    "prompt term": NO_PROMPT,
    "three terms": NO_TERMS,
    "score term": NO_SCORE,
    "tether on anchors": NO_TETHER,
    "tether on names": ("method.tether_names=0",),
    "guard": ("method.guard=0",),
    "boundary": ("method.boundary=0",),
    "aiming": ("method.aim=false",),
    "fresh adapters": ("method.kept_adapters=0",),
    "gate": ("head.gate=false",),
}
"""What turns each off."""
ALL_SEEDS = {(), NO_PROMPT, NO_TERMS, *(HOLDERS[label] for label in MAIN_HOLDERS)}
"""The rows of those two tables that the choice of the default rests on. The others have one seed."""

TETHERED_STREAMS = ("order II", "depth", "sizes")
"""Where `picca` was measured as `TETHERED`."""

DEPTHS = [("lora.blocks=1",), *((f"lora.blocks={blocks}", "train.learning_rate=0.001") for blocks in (4, 12))]
SIZES = (
    *("lora.rank=4", "lora.rank=64", "lora.targets=attention"),
    *("train.learning_rate=0.0005", "train.learning_rate=0.008", "train.steps=20", "train.steps=180"),
)


class Data(NamedTuple):
    root: Path
    held_out: Path | None = None
    """With class folders under test/, and under train/, which streams of validation splits score."""
    specialist: Path | None = None

    def overrides(self, stream: Stream) -> list[str]:
        """Those that name this machine's folders."""
        found = [f"benchmark.root={self.root}"]
        if stream.tasks:
            found.append(f"benchmark.tasks=[{', '.join(map(self._entry, stream.tasks))}]")
        if self.held_out and stream.holds_out:
            split = "train" if "benchmark.split=val" in stream.overrides else "test"
            found.append(f"benchmark.holdout=[{_at(self.held_out.name, self.held_out / split)}]")
        return found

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

    def run(self, stream: str, method: str, overrides: Overrides = (), seed: int = 0) -> Figures:
        own = STREAMS[stream]
        given = [
            *EVERY_RUN,
            *(() if self.whole else ECONOMY),
            *own.overrides,
            f"method.name={method}",
            *TETHERED * (method == "picca" and stream in TETHERED_STREAMS),
            *overrides,
        ]
        profile, paths = find_profile(own.profile), self.data.overrides(own)
        return trial(self.stored, profile, given, seed, *paths, name=stream, measure=measure)


def _at(name: str, path: Path) -> str:
    return f"{{name={json.dumps(name)}, path={json.dumps(str(path), ensure_ascii=False)}}}"
