"""The runs behind the claims, three seeds of each."""

from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.tables import Runs
from benchmarks.trials import LOGS, SEEDS, Stored, train, trial
from picca_engine.contract.new_run import plan_run
from picca_engine.jobs import prompts as prompts_job
from picca_engine.settings.loading import read_table
from picca_tui.commands.study import DEFAULT_DRAWS
from picca_tui.studies.kinds import KINDS, prompts
from picca_tui.studies.planning import plan_arms, plan_study
from picca_tui.studies.running import study_document, study_json
from picca_tui.studies.study import StudyOptions

HERE = Path(__file__).parent
STORED = Stored(HERE / "figures.jsonl")
ORDERS = 3


class Findings(NamedTuple):
    xtail: Path
    pairs: Path

    def runs(self, stream: str, method: str, *more: str) -> Runs:
        """Returns a method's figures for each seed. `stream` names a profile in this folder."""
        profile = HERE / f"{stream}.toml"
        overrides = [f"method.name={method}", *more]
        paths = [f"benchmark.root={self.xtail if stream == 'clip' else self.pairs}"]
        if method == "gift":
            # As many as a batch has images, which is GIFT's own proportion.
            overrides.append(f"method.pairs_per_step={read_table(profile)['train']['batch_size']}")
            # Photographs under their class prompts stand in for drawn ones. No stream has this set.
            paths.append(f"method.replay={self.xtail / 'caltech101' / 'val'}")
        return [trial(STORED, profile, overrides, seed, *paths) for seed in SEEDS]

    def study(self, kind: str) -> dict[str, list[dict[str, Any]]]:
        """The tables of `picca-tui study KIND clip.toml`. Until they are stored, it resumes from its runs."""
        if (tables := STORED.get(kind)) is not None:
            return tables
        profile, paths = HERE / "clip.toml", [f"benchmark.root={self.xtail}"]
        base = plan_run(profile, paths)
        variants = KINDS[kind].variants(StudyOptions(base.profile, orders=ORDERS))
        arms = plan_arms(base, paths, variants, SEEDS, LOGS)
        study = plan_study(kind, str(profile), arms, LOGS, name=None, metric="average", draws=DEFAULT_DRAWS)
        study.write()
        for _, plans in arms:
            for plan in plans:
                train(plan)
        # In this process, which has the frozen blocks' output already.
        with patch.object(prompts, "run_job", lambda _, **arguments: prompts_job.main(**arguments)):
            if (measure := KINDS[kind].measure) and measure(study, None):
                raise SystemExit(f"study {kind} could not be scored")
        STORED.put(tables := study_json(study, study_document(study, in_full=False))["tables"], kind)
        return tables
