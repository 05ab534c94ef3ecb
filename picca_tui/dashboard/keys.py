"""The one table of keys, from which come the bindings, the footer, the help and the command palette.

They are plain characters, because tmux can swallow modified ones.
"""

from dataclasses import dataclass
from typing import Literal

from textual.binding import Binding, BindingType

ScreenName = Literal["everywhere", "home", "run", "compare"]


@dataclass(frozen=True)
class Key:
    screen: ScreenName
    group: str
    shown: str
    action: str
    label: str
    help: str
    keys: str = ""
    """The keys as Textual names them, where there are others than `shown`."""


CONTROL = "Control"
"""The group that `--readonly` takes away."""

KEYS = (
    Key("run", "Pages", "o", "page('overview')", "overview", "Overview", "o,1"),
    Key("run", "Pages", "m", "page('matrix')", "matrix", "Matrix: heat map and metrics", "m,2"),
    Key("run", "Pages", "g", "page('geometry')", "geometry", "Geometry: spectrum, angles, drift", "g,3"),
    Key("run", "Pages", "t", "page('speed')", "speed", "Speed: step times, GPU, memory", "t,4"),
    Key("run", "Pages", "l", "page('log')", "log", "Log and events", "l,5"),
    Key("run", "Pages", "c", "page('config')", "config", "Config: the resolved profile", "c,6"),
    Key("run", "Pages", "h", "home", "home", "Home: all runs and profiles"),
    Key("run", "Replay", "[", "travel(-1, False)", "back", "Back one evaluation", "[,comma"),
    Key("run", "Replay", "]", "travel(1, False)", "on", "On one evaluation", "],."),
    Key("run", "Replay", "{", "travel(-1, True)", "task back", "Back one task", "{,<"),
    Key("run", "Replay", "}", "travel(1, True)", "task on", "On one task", "},>"),
    Key("run", "Replay", "n", "now", "now", "Return to the present"),
    Key("run", CONTROL, "p", "pause", "pause", "Pause, or go on"),
    Key("run", CONTROL, "e", "request('evaluate')", "evaluate", "Evaluate now, on the samples"),
    Key("run", CONTROL, "w", "request('save')", "save", "Save a checkpoint now"),
    Key("run", CONTROL, "s", "stop", "stop", "Save and stop, after asking"),
    Key("run", CONTROL, "r", "resume", "resume", "Resume a run that ended early"),
    Key("run", "View", "enter", "explain", "why", "Why a task's score moved"),
    Key("run", "View", "b", "behind", "behind", "Mark each metric's cells"),
    Key("run", "View", "v", "values", "values", "Matrix: scores, change, others"),
    Key("run", "View", "x", "dismiss_alerts", "dismiss", "Dismiss the alerts"),
    Key("home", "Runs", "enter", "open", "open", "Open a run, launch a profile"),
    Key("home", "Runs", "space", "mark", "mark", "Mark the run for comparison"),
    Key("home", "Runs", "c", "compare", "compare", "Compare marked, or all, runs"),
    Key("home", CONTROL, "n", "launch", "new run", "New run: check or launch"),
    Key("home", CONTROL, "s", "stop", "stop", "Save and stop, after asking"),
    Key("home", CONTROL, "r", "resume", "resume", "Resume a run that ended early"),
    Key("compare", "Compare", "g", "group", "group seeds", "Group seeds, or show each run"),
    Key("compare", "Compare", "v", "curve", "next curve", "Bring the next curve forward"),
    Key("compare", "Compare", "h", "home", "home", "Home: all runs and profiles"),
    Key("everywhere", "Panels", "tab", "next_panel(1)", "panel", "Go to the next panel"),
    Key("everywhere", "Panels", "z", "zoom", "zoom", "Fill the screen with the panel"),
    Key("everywhere", "Panels", "/", "filter", "filter", "Filter the log, config or a list"),
    Key("everywhere", "Panels", "y", "copy", "copy", "Copy the panel's text"),
    Key("everywhere", "Panels", "esc", "back", "back", "Leave the zoom, filter or replay", "escape"),
    Key("everywhere", "App", "d", "app.next_theme", "theme", "Theme: dark, light, the terminal's"),
    Key("everywhere", "App", "a", "app.toggle_ascii", "ASCII", "ASCII only, or back"),
    Key("everywhere", "App", "+", "app.refresh_rate(1)", "faster", "Refresh more often", "+,="),
    Key("everywhere", "App", "-", "app.refresh_rate(-1)", "slower", "Refresh less often"),
    Key("everywhere", "App", ":", "app.command_palette", "commands", "Command palette"),
    Key("everywhere", "App", "?", "help", "help", "Help"),
    Key("everywhere", "App", "q", "app.quit", "quit", "Quit; training goes on", "q,ctrl+c"),
)
MOVES = {
    "up,k": "move(-1)",
    "down,j": "move(1)",
    "pageup": "move(-1, True)",
    "pagedown": "move(1, True)",
    "home": "move(-1000000)",
    "end": "move(1000000)",
    "shift+tab": "next_panel(-1)",
    "left": "sideways(-1)",
    "right": "sideways(1)",
}


def keys_of(screen: ScreenName, *, readonly: bool = False) -> list[Key]:
    return [
        key
        for key in KEYS
        if key.screen in (screen, "everywhere") and not (readonly and key.group == CONTROL)
    ]


def bindings(screen: ScreenName) -> list[BindingType]:
    actions = {key.keys or key.shown: key.action for key in keys_of(screen)} | MOVES
    return [Binding(keys, action, show=False) for keys, action in actions.items()]
