"""The `picca-tui` command. `COMMANDS` gives the module of `commands/` that holds each, and its summary."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from picca_engine.errors import PiccaError
from picca_tui.commands.options import DEFAULT_LOGS, Logs
from picca_tui.output import has_terminal, never_fail_to_spell
from picca_tui.view_options import AsciiOption, RefreshOption, Theme, ThemeOption, ViewOptions

COMMANDS = {
    "run": ("training", "Start a run and watch it in the dashboard."),
    "batch": ("training", "Train without the dashboard, for scripts and CI."),
    "resume": ("training", "Go on with a stopped, failed or crashed run."),
    "attach": ("runs", "Open the dashboard of a run, live or ended."),
    "runs": ("runs", "List the runs and their status."),
    "stop": ("runs", "Make a run save and stop."),
    "compare": ("results", "Set runs' results and settings side by side."),
    "diff": ("results", "Show which classes and images a run broke or fixed, and why."),
    "classes": ("classes", "List a run's classes, or drop, rename and merge them."),
    "check": ("profiles", "Show a profile's tasks and what is missing; --download fetches it."),
    "init": ("profiles", "Write a profile for a folder of your own tasks."),
    "predict": ("models", "Try a run's model on images, before and after training."),
    "export": ("models", "Write a run's model for open_clip, transformers or peft."),
    "study": ("study", "Run one of the paper's experiments, or a grid, over seeds."),
    "audit": ("models", "Measure how far a fine-tuned model has drifted from its base."),
    "report": ("results", "Write an HTML page, figures and tables for runs or a study."),
    "bench": ("machine", "Time training and evaluation against plain baselines."),
    "cache": ("machine", "Show, prune or empty the cache of decoded images."),
}


class LazyCommands(TyperGroup):
    """Lists every command but imports only the chosen one, so that `--help` is instant."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in COMMANDS:
            self.add_command(_load(args[0]), args[0])
        return super().resolve_command(ctx, args)


def _load(name: str) -> Any:
    command = getattr(import_module(f"picca_tui.commands.{COMMANDS[name][0]}"), name)
    holder = typer.Typer(add_completion=False, rich_markup_mode=None)
    if isinstance(command, typer.Typer):
        holder.add_typer(command, name=name)
    else:
        holder.command(name)(command)
    return typer.main.get_group(holder).commands[name]


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"picca-tui {version('picca-tui')}")
        raise typer.Exit


# Without markup, brackets in a help text or in a mistyped argument stay as they are.
app = typer.Typer(
    cls=LazyCommands,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


@app.callback(invoke_without_command=True)
def home(
    ctx: typer.Context,
    logs: Logs = DEFAULT_LOGS,
    ascii: AsciiOption = False,
    theme: ThemeOption = Theme.DARK,
    refresh: RefreshOption = 1.0,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Fine-tune CLIP task after task, and watch forgetting live. With no command, opens the home screen."""
    if ctx.invoked_subcommand is None:
        raise typer.Exit(_open_home(ctx, logs, ViewOptions(ascii, theme, refresh)))
    # `picca-tui --logs DIR runs` means `picca-tui runs --logs DIR`.
    shared = {"logs": logs, "ascii": ascii, "theme": theme.value, "refresh": refresh}
    ctx.default_map = {ctx.invoked_subcommand: shared}


def _open_home(ctx: typer.Context, logs: Path, view: ViewOptions) -> int:
    if not has_terminal():
        ctx.fail("The home screen needs a terminal; give a command.")
    from picca_tui.dashboard.app import watch

    return watch(None, logs=logs, view=view)


def main() -> None:
    never_fail_to_spell()
    try:
        app(prog_name="picca-tui")
    except PiccaError as error:
        sys.exit(error.report())
