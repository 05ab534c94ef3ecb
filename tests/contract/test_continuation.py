import pytest

from picca_engine.contract.new_run import create_run
from picca_engine.errors import InputError
from tests.support.recorded import record_run, write_profile

NEW_TASK = "[[benchmark.tasks]]\nname = 'd'\n"


@pytest.fixture
def parent(tmp_path):
    settings = ["lora.rank=3", "method.guard=7", "benchmark.protocol=xtail", "benchmark.shots=5"]
    settings += ["train.epochs=2", "benchmark.tasks.0.path=/old/a", "benchmark.tasks.0.classes=['x', 'y']"]
    return record_run(write_profile(tmp_path), tmp_path / "logs", settings, name="parent")


@pytest.fixture
def go_on(parent, tmp_path):
    def create(text, *overrides):
        return create_run(write_profile(tmp_path, text), overrides, tmp_path / "logs", parent="parent")

    return create


def test_a_silent_profile_inherits_the_parents_settings_and_sets(go_on, parent):
    run = go_on(NEW_TASK)
    profile, earlier = run.profile(), parent.profile()
    assert (profile.benchmark.task_names(), profile.benchmark.holdout_names()) == (["a", "b", "d"], ["c"])
    assert (profile.model, profile.lora, profile.method) == (earlier.model, earlier.lora, earlier.method)
    assert (profile.benchmark.protocol, profile.benchmark.shots) == ("xtail", 5)
    assert run.record()["parent"] == str(parent.path)


def test_a_known_name_only_says_where_the_set_lies_now(go_on):
    tasks = go_on(f"{NEW_TASK}[[benchmark.tasks]]\nname = 'a'\npath = '/new/a'").profile().benchmark.tasks
    assert [task.name for task in tasks] == ["a", "b", "d"]
    assert (tasks[0].path, tasks[0].classes) == ("/new/a", ["x", "y"])


def test_a_held_out_set_that_is_now_trained_is_held_out_no_longer(go_on):
    benchmark = (
        go_on("[[benchmark.tasks]]\nname = 'c'\n[[benchmark.holdout]]\nname = 'e'").profile().benchmark
    )
    assert (benchmark.task_names(), benchmark.holdout_names()) == (["a", "b", "c"], ["e"])


def test_training_may_change_and_steps_replace_the_parents_epochs(go_on):
    profile = go_on(f"{NEW_TASK}[train]\nsteps = 9", "method.guard=1").profile()
    assert (profile.train.steps, profile.train.epochs, profile.method.guard) == (9, None, 1)


@pytest.mark.parametrize(
    "override",
    ["model.name=ViT-B-32", "lora.rank=4", "head.name=ridge", "method.name=lora", "benchmark.protocol=mtil"],
)
def test_what_the_adapters_depend_on_cannot_change(override, go_on, tmp_path):
    with pytest.raises(InputError, match=f"{override.partition('=')[0]} is .* --from has"):
        go_on(NEW_TASK, override)
    assert [path.name for path in (tmp_path / "logs").iterdir()] == ["parent"]


@pytest.mark.parametrize(
    ("table", "name", "line"),
    [
        ("tasks", "a", "classes = ['x']"),
        ("tasks", "a", "class_names = { x = 'a cross' }"),
        ("tasks", "b", "templates = ['a {}']"),
        ("tasks", "b", "parts = 2"),
        ("tasks", "b", "steps = 7"),
        ("tasks", "b", "columns = { label = 'Tier' }"),
        ("holdout", "c", "classes = ['x', 'y']"),
    ],
)
def test_a_key_on_a_parents_set_that_would_not_be_applied_is_refused(go_on, table, name, line):
    with pytest.raises(InputError, match=f"benchmark.{table}.{name}.{line.split()[0]} is .* --from has"):
        go_on(f"{NEW_TASK}[[benchmark.{table}]]\nname = '{name}'\n{line}")


def test_a_parents_set_may_be_repeated_as_it_was(go_on):
    tasks = go_on(f"[[benchmark.tasks]]\nname = 'a'\nclasses = ['x', 'y']\nparts = 1\n{NEW_TASK}")
    assert tasks.profile().benchmark.task_names() == ["a", "b", "d"]


def test_a_trained_task_cannot_be_held_out(go_on):
    with pytest.raises(InputError, match=r"benchmark\.holdout\.a: .* cannot be held out"):
        go_on(f"{NEW_TASK}[[benchmark.holdout]]\nname = 'a'")


@pytest.mark.parametrize("key", ["reference", "certificate"])
def test_the_certificate_is_not_made_again(go_on, key):
    with pytest.raises(InputError, match=f"method.{key} is .* --from has none"):
        go_on(NEW_TASK, f"method.{key}=/new/pairs")


def test_there_must_be_a_new_task(go_on):
    with pytest.raises(InputError, match="add a task with a new name"):
        go_on("[[benchmark.tasks]]\nname = 'b'")


@pytest.mark.parametrize("status", ["stopped", None])
def test_the_parent_must_be_finished(status, tmp_path):
    parent = record_run(write_profile(tmp_path), tmp_path, status=status)
    with pytest.raises(InputError, match="picca-tui resume"):
        create_run(write_profile(tmp_path, NEW_TASK), [], tmp_path, parent=parent.path)
