"""`make results`: picca against its rivals on X-TAIL. It trains what it lacks, so it resumes.

Where all ten sets are whole, the methods follow their published recipes, which needs a GPU.
On a subset `plan.ON_A_SUBSET` says what is run, and a CPU leaves out the rows that would take it days.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import torch
import xxhash

from benchmarks.methods import plan, tables
from benchmarks.methods.plot import draw
from benchmarks.tables import ROOT, publish
from benchmarks.trials import LOGS, Stored, sharing_frozen_work
from picca_engine.data.stream import load_stream
from picca_engine.errors import InputError
from picca_engine.settings.loading import load_profile

PUBLISHED = Path(__file__).with_name("figures.jsonl")


def is_whole(root: Path) -> bool:
    benchmark = load_profile("xtail", [f"benchmark.root={root}", "benchmark.missing=skip"]).benchmark
    return not benchmark.left_out.tasks and not any(task.caveats for task in load_stream(benchmark).tasks)


def folder(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return path.absolute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=folder, help="X-TAIL's sets")
    parser.add_argument("--held-out", type=folder, help="a set with train/ and test/ that no task trains on")
    parser.add_argument("--specialist", type=folder, help=f"holds {' and '.join(plan.SPECIALIST)}")
    parser.add_argument("--tables", nargs="+", choices=tables.TABLES, default=["main"])
    parser.add_argument("--publish", action="store_true", help="use the manual's figures, and rewrite it")
    arguments = parser.parse_args()
    data = plan.Data(arguments.root, arguments.held_out, arguments.specialist)
    kept = LOGS / f"results-{xxhash.xxh32_hexdigest(ascii(data).encode())}"
    kept.mkdir(parents=True, exist_ok=True)
    stored = Stored(PUBLISHED if arguments.publish else kept / "figures.jsonl")
    trials = plan.Trials(stored, data, is_whole(data.root), arguments.publish or torch.cuda.is_available())
    print("The sets are whole." if trials.whole else "This is a subset, so published figures do not compare.")
    made = {}
    for name in arguments.tables:
        with nullcontext() if trials.whole else sharing_frozen_work(images=False):
            made[name] = tables.TABLES[name](trials)
        (kept / f"{name}.md").write_text(made[name], encoding="utf-8")
        print(f"\n{made[name]}")
    if "main" in made:
        draw(
            tables.compared(trials, "order I"),
            (ROOT / "docs/images" if arguments.publish else kept) / "results.svg",
        )
    if arguments.publish:
        publish(made)
    print(f"Written to {kept}")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit("\n".join(error.problems)) from None
