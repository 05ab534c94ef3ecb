import pytest

from picca_engine.contract.new_run import plan_run
from picca_engine.errors import InputError
from picca_tui.headless import engines
from picca_tui.headless.engines import VISIBLE, Slots
from tests.support.recorded import write_profile


@pytest.fixture
def plans(tmp_path, monkeypatch):
    monkeypatch.delenv(VISIBLE, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "12")
    monkeypatch.setattr(engines, "installed_gpus", lambda: 4)
    return lambda count, *overrides: [plan_run(write_profile(tmp_path), overrides)] * count


def taken(room, plans, variable=VISIBLE):
    return [(environment := room.take(plan)) and environment[variable] for plan in plans]


def test_one_run_at_a_time_keeps_its_environment(plans):
    room = Slots(plans(2))
    assert [room.take(plan) for plan in plans(2)] == [{}, None]


def test_jobs_share_the_threads_among_the_runs_that_there_are(plans):
    assert taken(Slots(plans(4), jobs=3), plans(4), "OMP_NUM_THREADS") == ["4", "4", "4", None]
    assert taken(Slots(plans(2), jobs=8), plans(2), "OMP_NUM_THREADS") == ["6", "6"]


def test_runs_spread_over_the_gpus_and_take_the_one_that_comes_free(plans):
    room = Slots(plans(6), [1, 3], jobs=2)
    assert taken(room, plans(5)) == ["1", "3", "1", "3", None]
    room.release({VISIBLE: "3"})
    assert taken(room, plans(2)) == ["3", None]


def test_numbers_count_among_the_visible_gpus(plans, monkeypatch):
    monkeypatch.setenv(VISIBLE, "6,GPU-8932f937,4")
    assert taken(Slots(plans(2), [1, 2]), plans(2)) == ["GPU-8932f937", "4"]
    with pytest.raises(InputError, match="use numbers from 0 to 2"):
        Slots(plans(2), [4, 6])


def test_a_run_on_several_gpus_gets_as_many(plans):
    wide = plans(3, "train.devices=2")
    assert taken(Slots(wide, [0, 1, 2, 3]), wide) == ["0,1", "2,3", None]


@pytest.mark.parametrize(
    ("override", "devices", "message"),
    [
        ("train.device=auto", [0, 4], "this machine has 4"),
        ("train.device=cuda:2", [0], "--set train.device=cuda"),
        ("train.devices=2", [0], "list more GPUs"),
    ],
)
def test_what_could_never_start_is_refused(override, devices, message, plans):
    with pytest.raises(InputError, match=message):
        Slots(plans(1, override), devices)
