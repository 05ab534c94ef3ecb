"""Tests the PI-CCA paper's claims on the test splits of clip.toml, over three seeds.

    PICCA_DATA=XTAIL python -m benchmarks.findings.claims

It trains what claims.jsonl lacks, and prints each study's tables and the comparisons with rivals.
A study's runs are those of `picca-tui study KIND benchmarks/findings/clip.toml`, with `--orders 3`.
"""

import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.tables import print_comparison
from benchmarks.trials import (
    LOGS,
    SEEDS,
    Figures,
    Stored,
    figures_of,
    sharing_frozen_work,
    train,
    trial,
)
from picca_engine.contract.new_run import plan_run
from picca_engine.jobs import prompts as prompts_job
from picca_tui.commands.study import DEFAULT_DRAWS
from picca_tui.studies.kinds import KINDS, prompts
from picca_tui.studies.planning import plan_arms, plan_study
from picca_tui.studies.running import study_document, study_json
from picca_tui.studies.study import StudyOptions

HERE = Path(__file__).parent
PROFILE, STORED = HERE / "clip.toml", Stored(HERE / "claims.jsonl")
STUDIES, ORDERS = ("ablation", "prompts", "drift", "orders"), 3
RIVALS = {"mtil": ("picca-paper", "lora", "c-clip", "gift", "apr"), "xtail": ("picca-paper", "rail")}
# As many as a batch has images, which is GIFT's own proportion.
OWN = {"gift": ["method.pairs_per_step=32"]}


def replayed(method: str, xtail: str) -> list[str]:
    """Photographs under their class prompts stand in for GIFT's drawn ones. No stream has this set."""
    return [f"method.replay={Path(xtail, 'caltech101', 'val').absolute()}"] * (method == "gift")


def compared(protocol: str, method: str) -> list[Figures]:
    overrides = [f"benchmark.protocol={protocol}", f"method.name={method}", *OWN.get(method, [])]
    paths = replayed(method, os.environ["PICCA_DATA"])
    return [trial(STORED, PROFILE, overrides, seed, *paths) for seed in SEEDS]


def studied(kind: str) -> dict[str, Any]:
    """The study's tables. Until they are stored, it resumes from its runs."""
    if (tables := STORED.get(kind)) is not None:
        return tables
    base = plan_run(PROFILE)
    arms = plan_arms(base, [], KINDS[kind].variants(StudyOptions(base.profile, orders=ORDERS)), SEEDS, LOGS)
    study = plan_study(kind, str(PROFILE), arms, LOGS, name=None, metric=None, draws=DEFAULT_DRAWS)
    study.write()
    for variant, plans in arms:
        for seed, plan in zip(SEEDS, plans, strict=True):
            if STORED.get(kind, variant.label, seed) != (figures := figures_of(train(plan))):
                STORED.put(figures, kind, variant.label, seed)
    # In this process, which has the frozen blocks' output already.
    with patch.object(prompts, "run_job", lambda _, **arguments: prompts_job.main(**arguments)):
        if (measure := KINDS[kind].measure) and measure(study, None):
            raise SystemExit(f"study {kind} could not be scored")
    STORED.put(tables := study_json(study, study_document(study, in_full=False))["tables"], kind)
    return tables


def main() -> None:
    with sharing_frozen_work():
        for kind in STUDIES:
            for name, rows in studied(kind).items():
                print(f"\n{kind}: {name}", *rows, sep="\n")
        for protocol, methods in RIVALS.items():
            print_comparison(protocol, {method: compared(protocol, method) for method in methods})


if __name__ == "__main__":
    main()
