"""Searches `picca-paper`'s readings and weights on the validation splits of clip.toml.

    python -m benchmarks.findings.search XTAIL COCO/val2017

It trains what search.jsonl lacks, and prints every setting's scores.
"""

import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.trials import SEEDS, Stored, sharing_frozen_work, trial

HERE = Path(__file__).parent
PROFILE, STORED = HERE / "clip.toml", Stored(HERE / "search.jsonl")
VALIDATION = "benchmark.split=val"
# Factors on all three weights. The last two readings do harm sooner.
STRENGTHS = {
    "first-task": (0.01, 0.1, 1, 10),
    "anchors": (0.001, 0.01, 0.1, 1),
    "coco": (0.001, 0.01, 0.1, 1),
}
# A weight of 0 would be the ablation's, so each part stays on.
VALUES = {
    "alpha": (0.0001, 0.01, 0.1),
    "beta": (0.001, 0.01, 1.0),
    "lambda1": (0.01, 1.0, 10.0),
    "lambda2": (0.001, 0.1, 1.0),
    "lambda3": (0.0005, 0.05, 0.5),
}
FINALISTS = 2


class Setting(NamedTuple):
    reading: str
    lambda1: float = 1.0
    lambda2: float = 0.1
    lambda3: float = 0.05
    alpha: float = 0.001
    beta: float = 0.05

    def scaled(self, factor: float) -> "Setting":
        weights = (float(f"{factor * weight:.3g}") for weight in self[1:4])
        return Setting(self.reading, *weights, *self[4:])


class Search:
    def __init__(self, root: str, coco: str) -> None:
        self.root, self.coco = root, coco
        self.tried: dict[Setting, dict[int, float]] = {}

    def score(self, setting: Setting, seed: int = 0) -> float:
        """The mean of Average and Last."""
        overrides = [VALIDATION, *(f"method.{key}={value}" for key, value in setting._asdict().items())]
        # In a key, "coco" stands for reference pairs, which take the place of either other reading.
        paths = ["method.reading=anchors", f"method.reference={self.coco}"] * (setting.reading == "coco")
        figures = trial(STORED, PROFILE, overrides, seed, self.root, *paths)
        self.tried.setdefault(setting, {})[seed] = (figures["average"] + figures["last"]) / 2
        return self.tried[setting][seed]

    def run(self) -> Setting:
        """Each reading at four strengths, then one key at a time, then the leaders with more seeds."""
        for reading, factors in STRENGTHS.items():
            for factor in factors:
                self.score(Setting(reading).scaled(factor))
        # The readings' best are within a point of each other, and this one alone is so at full strength.
        best = Setting("first-task")
        for key, values in VALUES.items():
            best = max([best, *(best._replace(**{key: value}) for value in values)], key=self.score)
        leaders = sorted(self.tried, key=self.score, reverse=True)[:FINALISTS]
        # Or a default would be given up for one seed's luck.
        finalists = dict.fromkeys([Setting("first-task"), *leaders])
        return max(finalists, key=lambda setting: fmean(self.score(setting, seed) for seed in SEEDS))


def main(xtail: str, coco: str) -> None:
    search = Search(root := f"benchmark.root={xtail}", coco)
    with sharing_frozen_work():
        lora = [trial(STORED, PROFILE, [VALIDATION, "method.name=lora"], seed, root) for seed in SEEDS]
        best = search.run()
    print("lora", *(f"{(run['average'] + run['last']) / 2:.1f}" for run in lora))
    for setting, scores in search.tried.items():
        print(setting, *(f"{score:.1f}" for score in scores.values()), "best" * (setting == best))


if __name__ == "__main__":
    main(*sys.argv[1:])
