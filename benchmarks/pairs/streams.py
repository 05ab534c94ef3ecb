"""Compares the methods on a caption stream and a SugarCrepe stream, over three seeds.

    PICCA_DATA=DIR python -m benchmarks.pairs.streams XTAIL

It trains what figures.jsonl lacks, and prints the tables. `gift` replays images from XTAIL.
"""

import sys
from pathlib import Path

from benchmarks.findings.claims import replayed
from benchmarks.tables import print_comparison
from benchmarks.trials import SEEDS, Figures, Stored, sharing_frozen_work, trial

HERE = Path(__file__).parent
STORED = Stored(HERE / "figures.jsonl")
STREAMS = ("captions", "concepts")
METHODS = ("zero-shot", "lora", "c-clip", "mod-x", "gift", "apr", "picca-paper", "picca")
OWN = {
    # As many as a batch has images, which is GIFT's own proportion.
    "gift": ["method.pairs_per_step=16"],
    # The paper's reach in a third of its steps, each of which takes a caption through the whole tower.
    "apr": ["method.attack_steps=3", "method.attack_size=0.03"],
}


def run(stream: str, method: str, seed: int, xtail: str, *more: str) -> Figures:
    overrides = [f"method.name={method}", *OWN.get(method, []), *more]
    return trial(STORED, HERE / f"{stream}.toml", overrides, seed, *replayed(method, xtail))


def main(xtail: str) -> None:
    with sharing_frozen_work():
        for stream in STREAMS:
            runs = {
                method: [
                    run(stream, method, seed, xtail)
                    for seed in (SEEDS[:1] if method == "zero-shot" else SEEDS)
                ]
                for method in METHODS
            }
            print_comparison(stream, runs)


if __name__ == "__main__":
    main(*sys.argv[1:])
