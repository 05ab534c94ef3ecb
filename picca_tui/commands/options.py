"""Options that several commands share. Declare one as `logs: Logs = DEFAULT_LOGS`, or with None or False."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from picca_engine.errors import InputError

DEFAULT_LOGS = Path("logs")
MOST_NUMBERS = 1_000


def expand_home(path: Path | None) -> Path | None:
    # Shells leave the ~ of `--logs=~/runs` alone.
    try:
        return path and path.expanduser()
    except RuntimeError:
        raise InputError(f"{path}: that user has no home folder; write the path in full") from None


def complete_run(ctx: typer.Context, incomplete: str) -> list[str]:
    from picca_engine.contract.run_folder import list_runs

    names = [run.name for run in list_runs(Path(ctx.params.get("logs") or DEFAULT_LOGS))]
    return [name for name in names if name.startswith(incomplete)]


def run_argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, autocompletion=complete_run)


def option(flag: str, metavar: str, help: str, **more: Any) -> Any:
    """Declares an option that takes a value."""
    return typer.Option(flag, metavar=metavar, help=help, **more)


RunName = Annotated[str, run_argument("RUN", "A run folder, or its name.")]
ProfileName = Annotated[
    str, typer.Argument(metavar="PROFILE", help="A profile file, or the name of a shipped one, such as demo.")
]
Overrides = Annotated[
    list[str] | None, option("--set", "KEY=VALUE", "Override a setting, as in train.steps=100. Repeatable.")
]
After = Annotated[
    str | None,
    option("--after", "TASK", "The model after this task, by name or number. Default: the last finished."),
]
Device = Annotated[str, option("--device", "NAME", "auto, cpu, mps, cuda or cuda:N.")]
Logs = Annotated[Path, option("--logs", "DIR", "The folder that holds runs.", callback=expand_home)]
Seeds = Annotated[str | None, option("--seeds", "LIST", "One run for each seed, as in 0,1,2 or 0-4.")]
Require = Annotated[
    list[str] | None,
    option("--require", "CONDITION", 'Exit 3 unless it holds, as in "forgetting<=5". Repeatable.'),
]
Parent = Annotated[
    str | None,
    option(
        "--from",
        "RUN",
        "Train the profile's new tasks on top of this finished run.",
        autocompletion=complete_run,
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Go ahead with a run that has missed a --require.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the custom method of a run, though its code is new to you.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the results on stdout as lines of JSON.")]
SummaryFile = Annotated[
    Path | None, option("--summary", "FILE", "Append the results as Markdown, for a CI page.")
]
Name = Annotated[str | None, option("--name", "NAME", "Name the run's folder.")]
Devices = Annotated[
    str | None, option("--devices", "LIST", "Spread the runs over these GPUs, as in 0,1,2,3.")
]
Jobs = Annotated[int, option("--jobs", "N", "Runs at once; with --devices, on each GPU.", min=1)]


def parse_seeds(text: str | None) -> list[int] | None:
    """Parses --seeds. It is None where the option was not given, so that the profile's own seed stands."""
    return None if text is None else parse_numbers("--seeds", text)


def parse_devices(text: str | None) -> list[int]:
    return [] if text is None else parse_numbers("--devices", text)


def parse_numbers(flag: str, text: str) -> list[int]:
    """Parses distinct whole numbers, written as 0,1,2 or 0-2."""
    numbers: list[int] = []
    for part in re.split(r"\s*,\s*|\s+", text.strip().removesuffix(",")):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise InputError(f"{flag} {text}: cannot read {part!r}; use whole numbers, as in 0,1,2 or 0-2")
        if len(numbers) + len(span) > MOST_NUMBERS:
            raise InputError(f"{flag} {text}: the limit is {MOST_NUMBERS:,} numbers")
        numbers += span
    repeated = [number for number, count in Counter(numbers).items() if count > 1]
    if repeated:
        raise InputError(f"{flag} {text}: {repeated[0]} is there twice; give each number once")
    return numbers
