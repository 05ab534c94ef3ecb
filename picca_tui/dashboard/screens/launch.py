"""A form that checks or launches a profile, with overrides and a choice of device."""

import os
import re
import shlex
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import Screen
from textual.timer import Timer
from textual.widget import Widget
from textual.widgets import Button, Input, Label, OptionList

from picca_engine.contract.launching import Job, start_engine
from picca_engine.contract.new_run import PlannedRun, plan_run
from picca_engine.errors import InputError, PiccaError, printable
from picca_engine.host.resources import Gpu, visible_gpus
from picca_engine.settings.loading import dump_profile
from picca_tui.dashboard.panels.texts import toml_text, wrapped_log
from picca_tui.dashboard.screens.board import Host
from picca_tui.dashboard.widgets import Panel, Sheet, text_input
from picca_tui.drawing.lines import Drawing, Room, join, key_hint, muted, wrap
from picca_tui.drawing.numbers import quantity

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_KEY = r"[\w.-]+\s*="
_PIECE = re.compile(rf"{_QUOTED}|\S")
_NEXT = re.compile(rf"[\s,;]+(?:--set[\s=]+)?(?=['\"]?{_KEY})")


def split_overrides(line: str) -> list[str]:
    """Splits overrides at each `key=` outside quotes and brackets, so that values may hold spaces.

    A line pasted from a shell, with `--set` and quotes around whole items, means the same.
    """
    line = re.sub(r"^--set[\s=]+", "", line.strip())
    items = []
    begin = depth = 0
    for piece in _PIECE.finditer(line):
        depth += (piece[0] in ("[", "{")) - (piece[0] in ("]", "}"))
        if piece.start() >= begin and depth <= 0 and (gap := _NEXT.match(line, piece.end())):
            items.append(line[begin : piece.end()])
            begin = gap.end()
    items = [item[1:-1] if re.fullmatch(_QUOTED, item) else item for item in (*items, line[begin:]) if item]
    for item in items:
        if not re.match(_KEY, item):
            raise InputError(f"{item}: write key=value, as in train.steps=100")
    return items


MOST_BYTES = 1024 * 1024


class BackgroundCheck:
    """The job of `picca-tui check`, with output that a screen can follow."""

    def __init__(self, plan: PlannedRun) -> None:
        arguments = {"profile": plan.source, "overrides": list(plan.overrides), "parent": plan.parent}
        self._held = ExitStack()
        # A file, since a full pipe would hold the check up.
        self._output = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": self._output}
        environment = {**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace", "PYTHONUNBUFFERED": "1"}
        self.job = self._held.enter_context(
            Job("check", arguments | {"download": False}, env=environment, **streams)
        )

    def lines(self) -> list[str]:
        return os.pread(self._output.fileno(), MOST_BYTES, 0).decode(errors="replace").splitlines()

    def close(self) -> None:
        self._held.close()


TYPING_PAUSE_SECONDS = 0.3
CHECK_TITLES = {None: ("Checking", "warn"), 0: ("Check passed", "good")}
HINTS = [
    key_hint("tab", "next field"),
    key_hint("enter", "next, or press"),
    key_hint("pgdn", "scroll"),
    key_hint("esc", "back"),
]


def _describe(gpu: Gpu) -> str:
    memory = f"{quantity(gpu.free_gb, '')} of {quantity(gpu.memory_total_gb, ' GB')} free"
    return f"cuda:{gpu.index}  {gpu.name}, {memory}, {quantity(gpu.percent, '%')} busy"


def _field(label: str, widget: Widget) -> Horizontal:
    return Horizontal(Label(label), widget, classes="field")


def _text_field(label: str, name: str, placeholder: str, value: str = "") -> Horizontal:
    return _field(label, text_input(name, printable(value), placeholder))


class LaunchScreen(Screen[None]):
    AUTO_FOCUS = "#overrides"
    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape", "dismiss"),
        ("up,left", "app.focus_previous"),
        ("down,right", "app.focus_next"),
        Binding("pageup", "scroll(-1)", priority=True),
        Binding("pagedown", "scroll(1)", priority=True),
    ]
    app: Host

    def __init__(self, profile: str) -> None:
        super().__init__()
        self._profile = profile
        gpus = {f"cuda:{gpu.index}": _describe(gpu) for gpu in visible_gpus()}
        as_it_is = "as the profile says" + ("" if gpus else " (no NVIDIA GPU is visible)")
        self._devices = {"": as_it_is, **gpus, "cpu": "cpu"}
        self.verdict = Panel("verdict")
        self._footer = Sheet("footer")
        self.check: BackgroundCheck | None = None
        self._typing: Timer | None = None

    def compose(self) -> ComposeResult:
        with Vertical(id="form") as form:
            form.border_title = "New run"
            yield _text_field(
                "Profile", "profile", "a .toml file, or a shipped profile's name", self._profile
            )
            yield _text_field("Overrides", "overrides", "as in: method.name=lora train.steps=100")
            yield _text_field("Name", "name", "of the run's folder; optional")
            yield _text_field("From", "parent", "a finished run to continue; optional")
            yield _field("Device", OptionList(*self._device_lines(0), id="device", compact=True))
            buttons = [Button(label, id=label.lower(), compact=True) for label in ("Launch", "Check")]
            yield Horizontal(*buttons, id="buttons")
        yield from (self.verdict, self._footer)

    def _device_lines(self, chosen: int) -> list[Content]:
        words = enumerate(self._devices.values())
        return [Content(f"({'*' if index == chosen else ' '}) {printable(text)}") for index, text in words]

    def on_mount(self) -> None:
        self._footer.show(lambda room: Drawing(lines=[[(" ", ""), *join(HINTS, room.width - 1)]]))
        self._validate()
        self.set_interval(0.5, self._show_check)

    def on_unmount(self) -> None:
        self._drop_check()

    def _plan(self) -> tuple[PlannedRun, str]:
        """Returns the run that the form describes, and the command that would start it."""
        typed = {field.id: field.value.strip() for field in self.query(Input)}
        device = list(self._devices)[self.query_one(OptionList).highlighted or 0]
        overrides = split_overrides(typed["overrides"]) + [f"train.device={device}"] * bool(device)
        logs = self.app.logs
        if not typed["profile"]:
            raise InputError("Name a profile: a .toml file, or a shipped one such as demo.")
        plan = plan_run(
            typed["profile"], overrides, logs, name=typed["name"] or None, parent=typed["parent"] or None
        )
        if plan.name and (logs / plan.name).exists():
            raise InputError(f"{logs / plan.name} exists; choose another name")
        options = [("--set", override) for override in overrides]
        options += [("--name", typed["name"]), ("--from", typed["parent"])]
        options += [("--logs", str(logs))] * (str(logs) != "logs")
        words = [word for option, value in options if value for word in (option, value)]
        return plan, shlex.join(["picca-tui", "run", typed["profile"], *words])

    def _validate(self) -> PlannedRun | None:
        """Shows the resolved profile and returns its plan, or shows what is wrong."""
        if self._typing:
            self._typing.stop()
        self._drop_check()
        try:
            plan, command = self._plan()
        except (PiccaError, OSError) as error:
            self._refuse(str(error))
            return None

        def draw(room: Room) -> Drawing:
            head = wrap(command, room.width, "accent")
            drawing = toml_text(
                "Valid", dump_profile(plan.profile), Room(room.width, room.height - len(head))
            )
            return replace(drawing, head=head, figures=[muted("Check also reads the data")])

        self.verdict.show(draw)
        return plan

    def _refuse(self, why: str) -> None:
        self.verdict.show(lambda room: Drawing("Cannot run", wrap(why, room.width), border="bad"))

    def _drop_check(self) -> None:
        if self.check:
            self.check.close()
        self.check = None

    def _show_check(self) -> None:
        if self.check is None:
            return
        code = self.check.job.process.poll()
        lines = self.check.lines()
        title, ink = CHECK_TITLES.get(code, ("Check failed", "bad"))

        def draw(room: Room) -> Drawing:
            wrapped = wrapped_log([line.rstrip() for line in lines], room.width)
            return Drawing(title, wrapped, follow=max(len(wrapped) - 1, 0), border=ink)

        self.verdict.show(draw, (id(self.check), code, *lines))

    def on_input_changed(self) -> None:
        if self._typing:
            self._typing.stop()
        self._typing = self.set_timer(TYPING_PAUSE_SECONDS, self._validate)

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        for index, line in enumerate(self._device_lines(event.option_index)):
            event.option_list.replace_option_prompt_at_index(index, line)
        self._validate()

    def on_input_submitted(self) -> None:
        self.focus_next()

    def on_option_list_option_selected(self) -> None:
        self.focus_next()

    def action_scroll(self, direction: int) -> None:
        self.verdict.move(direction * self.verdict.page)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if (plan := self._validate()) is None:
            return self.app.bell()
        try:
            if event.button.id == "check":
                self.check = BackgroundCheck(plan)
                return self._show_check()
            plan.refuse_missing_data()
            run = plan.create(self.app.logs)
            start_engine(run, detach=True)
        except (PiccaError, OSError) as error:
            return self._refuse(str(error))
        self.app.pop_screen()
        return self.app.open_run(run)
