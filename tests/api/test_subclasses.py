"""A user's subclasses of `picca` and `picca-paper`, and the figures that a method logs."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from picca_engine.errors import InputError
from picca_engine.methods.registry import resolve_method
from picca_engine.settings.loading import differences, load_profile
from picca_tui.dashboard.panels.steps import losses
from picca_tui.drawing.lines import Room
from tests.resume.streams import choosing, events, stop_after, weights, write_stream
from tests.support.engine import new_run, resume, train
from tests.support.tiny import write_digit_task

NAME = "[b]shift[/b]"
SOURCE = f"""
from picca_engine import Picca, PiccaPaper, PiccaSettings

class Empty(Picca): pass

class EmptyPaper(PiccaPaper): pass

class WatchedSettings(PiccaSettings):
    scale: float = -1000.0

class Watched(Picca):
    Settings = WatchedSettings

    def losses(self, batch):
        losses = super().losses(batch)
        self.log_figure("{NAME}", self.settings.scale * losses["task"])
        return losses

    def after_step(self, batch):
        if batch.step == 0:
            self.log_figure("task", 7)
"""


@pytest.fixture
def profile(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return write_stream(tmp_path, ("low",))


def numbers(run):
    return (
        weights(run),
        [step["losses"] for step in events(run, "step")],
        run.summary() | dict.fromkeys(("method", "run_dir", "parent")),
    )


@pytest.mark.parametrize(("method", "subclass"), [("picca", "Empty"), ("picca-paper", "EmptyPaper")])
def test_an_empty_subclass_trains_resumes_and_continues_as_its_method_does(profile, method, subclass):
    _, *small = choosing(method, profile)
    usual = train(profile, f"method.name={method}", *small)
    custom = stop_after(2, new_run(profile, f"method.name=mine.py:{subclass}", *small))
    assert resume(custom) == 0
    assert numbers(custom) == numbers(usual)

    write_digit_task(profile.parent / "high", (6, 7))
    (later := profile.with_name("later.toml")).write_text("[[benchmark.tasks]]\nname = 'high'\npath = 'high'")
    assert numbers(train(later, parent=custom.path)) == numbers(train(later, parent=usual.path))
    with pytest.raises(InputError, match=r"method\.reference"):
        new_run(later, "method.reference=high", parent=custom.path)


def test_a_logged_figure_is_plotted_and_is_no_loss(profile):
    _, *small = choosing("picca", profile)
    run = train(profile, "method.name=mine.py:Watched", "logging.tensorboard=true", *small)
    assert numbers(run) == numbers(train(profile, *small))
    steps = events(run, "step")
    wanted = pytest.approx([-1000 * step["losses"]["task"] for step in steps], rel=1e-4)
    assert [step["figures"][NAME] for step in steps] == wanted
    assert [step["figures"].get("task") for step in steps] == [7, None, None]
    mirror = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [point.value for point in mirror.Scalars(f"figure/{NAME}")] == wanted
    for room in (Room(44, 4), Room(120, 30)):
        panel = losses(run.state(), room)
        assert NAME in "".join(text for text, _ in panel.lines[0])
        assert float(panel.figures[0][1][0]) == pytest.approx(sum(steps[-1]["losses"].values()), rel=0.01)


@pytest.mark.parametrize(
    "source",
    [
        "import picca_engine\nclass Picca(picca_engine.Picca): pass\nclass X(Picca): pass",
        "import picca_engine as engine\nclass X(engine.Picca): pass",
        "from picca_engine import Picca as Base\nclass X(Base): pass",
        "from picca_engine import *\nclass X(Picca): pass",
        "from mine import Watched\nclass X(Watched): pass",
        "import mine\nclass X(mine.Empty): pass",
    ],
)
def test_a_subclass_has_the_defaults_however_it_is_written(tmp_path, source):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "other.py").write_text(source)
    file = tmp_path / "months.toml"
    file.write_text(
        "model.name = 'bridge'\nmethod = {name = 'picca', xi = 0.5}\n"
        "benchmark.tasks = [{name = 'a', path = 'a'}]"
    )
    custom, usual = load_profile(file, ["method.name=other.py:X"]), load_profile(file)
    assert [key for key, *_ in differences(custom, usual) if not key.startswith("method.")] == []
    assert custom.method.model_extra == {"k": 32, "h": 192, "perturbations": 2, "xi": 0.5}


def test_a_class_that_is_only_called_picca_has_none_of_its_defaults(profile):
    profile.with_name("other.py").write_text("from picca_engine import Method\nclass Picca(Method): pass")
    assert not load_profile(profile, ["method.name=other.py:Picca"]).has_head


@pytest.mark.parametrize(
    ("source", "way_out"),
    [
        ("class X([Picca][0]): pass", "add picca_engine.Picca as its last base"),
        ("class X(Picca): Settings = MethodSettings", "derive its Settings from picca_engine.PiccaSettings"),
    ],
)
def test_a_subclass_that_would_lack_the_defaults_is_refused(profile, source, way_out):
    profile.with_name("other.py").write_text(f"from picca_engine import MethodSettings, Picca\n{source}")
    with pytest.raises(InputError, match=way_out):
        resolve_method(load_profile(profile, ["method.name=other.py:X"]))
