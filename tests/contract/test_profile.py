import pytest

from picca_engine import limits
from picca_engine.errors import InputError
from picca_engine.settings.idle import idle_keys
from picca_engine.settings.loading import dump_profile, load_profile, method_defaults, shipped_profiles
from tests.support.recorded import TWO_TASKS, write_profile


def refusal(profile, *overrides):
    with pytest.raises(InputError) as caught:
        load_profile(profile, overrides)
    return str(caught.value)


@pytest.mark.parametrize("name", shipped_profiles())
def test_a_shipped_profile_loads_by_name_and_survives_being_stored(name, tmp_path):
    profile = load_profile(name)
    assert load_profile(write_profile(tmp_path, dump_profile(profile))) == profile


@pytest.mark.parametrize(
    ("overrides", "is_idle"),
    [
        # 160 images, for 64 directions.
        (["method.reading=anchors"], True),
        (["method.reading=anchors", "method.k=40"], False),
        (["method.reading=anchors", "benchmark.shots=0"], False),
        # Ten classes give a certificate of nine directions.
        ([], False),
        (["benchmark.shots=4"], True),
    ],
)
def test_the_papers_refresh_is_idle_where_every_task_is_known_to_be_too_small(overrides, is_idle):
    tasks = 'benchmark.tasks=[{name="eurosat"}, {name="mnist"}]'
    profile = load_profile("xtail", ["method.name=picca-paper", tasks, *overrides])
    assert ("method.alpha" in idle_keys(profile)) == is_idle


def test_a_methods_defaults_are_those_that_a_silent_profile_gets():
    for method, protocol in [("picca", "incremental"), ("picca", "retrieval"), ("lora", "incremental")]:
        tasks = 'benchmark={tasks=[{name="own", path="."}]}'
        profile = load_profile(
            "xtail", [tasks, "train={}", f"benchmark.protocol={protocol}", f"method.name={method}"]
        )
        defaults = method_defaults(method, ["picca", "keeplora"], {"benchmark.protocol": protocol})
        assert defaults["train.learning_rate"] == profile.train.learning_rate
        assert defaults.get("head.name", "none") == profile.head.name


def test_defaults_suit_the_model_and_yield_to_the_file(tmp_path):
    bridge = load_profile(write_profile(tmp_path, TWO_TASKS + "[train]\nsteps = 7"))
    clip = load_profile(write_profile(tmp_path, TWO_TASKS.replace('name = "bridge"', "")))
    assert (bridge.train.steps, bridge.train.batch_size, bridge.model.pretrained) == (7, 32, "own")
    assert (clip.model.name, clip.train.batch_size) == ("ViT-B-16-quickgelu", 64)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nstepz = 5", "train.stepz is not a known key; did you mean train.steps?"),
        ("[train]\nlr = 0.1", "did you mean train.learning_rate?"),
        ("[train]\nbatch-size = 8", "did you mean train.batch_size?"),
        ("[trian]\nsteps = 5", "trian is not a known key; did you mean train?"),
        ("[lora]\nshots = 5", "did you mean benchmark.shots?"),
        ("[lora]\nrank = 0", "lora.rank is 0; use 1 or more"),
        ("[train]\nsteps = '5'", "train.steps is '5'; use a whole number, without quotes"),
        ("[train]\nsteps = true", "train.steps is True; use a whole number"),
        ("[train]\nlearning_rate = nan", "use a finite number"),
        ("[method]\nname = 'pica'", "did you mean picca?"),
        ("[method]\nname = 'lora'\nlambda1 = 2", "method.lambda1 is not a known key"),
        ("[benchmark]\nprotocol = 'X-TAIL'", "did you mean xtail?"),
        ("[[benchmark.tasks]]\nname = 'c'", "'c' is named twice"),
        ("[[benchmark.tasks]]\nname = 'd'\npth = 'x'", "did you mean benchmark.tasks.path?"),
        ("[train]\ndevice = “cpu”", "line 12, column 10): 'device = “cpu”'"),
        ("[train]\nsteps =\u00a05", r"'steps =\xa05'"),
    ],
)
def test_a_mistake_is_told_with_its_file_key_and_way_out(text, message, tmp_path):
    profile = write_profile(tmp_path, TWO_TASKS + "\n" + text)
    assert refusal(profile).startswith(f"{profile}: ")
    assert message in refusal(profile)


def test_all_mistakes_are_told_at_once(tmp_path):
    told = refusal(write_profile(tmp_path, TWO_TASKS + "[lora]\nrank = 0"), "train.stepz=1").splitlines()
    assert ["(--set)" in line for line in told] == [False, True]


@pytest.mark.parametrize("saved", [lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n")])
def test_a_file_saved_on_windows_means_the_same(saved, tmp_path):
    clean = load_profile(write_profile(tmp_path))
    (tmp_path / "saved.toml").write_bytes(saved(TWO_TASKS).encode())
    assert load_profile(tmp_path / "saved.toml") == clean


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_file_in_another_encoding_means_the_same(encoding, tmp_path):
    text = TWO_TASKS + '[[benchmark.holdout]]\nname = "L\u00f6we"\n'
    (tmp_path / "saved.toml").write_bytes(text.encode(encoding))
    assert load_profile(tmp_path / "saved.toml") == load_profile(write_profile(tmp_path, text))


def test_what_is_no_profile_is_refused_by_cause(tmp_path):
    (tmp_path / "cut.toml").write_bytes(TWO_TASKS.encode("utf-16")[:-1])
    assert "save the file as UTF-8" in refusal(tmp_path / "cut.toml")
    assert "it is a folder" in refusal(tmp_path)
    assert "no such profile" in refusal("x" * 5000)
    assert "format 2 is newer" in refusal(write_profile(tmp_path, "format = 2\nfuture = 1"))


@pytest.mark.parametrize(
    ("override", "read", "expected"),
    [
        ("train.steps=9", lambda p: p.train.steps, 9),
        (" train.steps = 1_000 ", lambda p: p.train.steps, 1000),
        ("train.learning_rate=1e-4", lambda p: p.train.learning_rate, 1e-4),
        ("train.learning_rate=.5", lambda p: p.train.learning_rate, 0.5),
        ("train.learning_rate=1", lambda p: p.train.learning_rate, 1.0),
        ("train.augment=true", lambda p: p.train.augment, True),
        ("train.augment=True", lambda p: p.train.augment, True),
        ("method.name=picca-paper", lambda p: p.method.name, "picca-paper"),
        ('method.name="lora"', lambda p: p.method.name, "lora"),
        ("benchmark.tasks.1.name=2024", lambda p: p.benchmark.task_names(), ["a", "2024"]),
        ("benchmark.tasks.0.name=x=y", lambda p: p.benchmark.task_names(), ["x=y", "b"]),
        ("benchmark.tasks=[{name='z'}]", lambda p: p.benchmark.task_names(), ["z"]),
        ("benchmark.holdout=[]", lambda p: p.benchmark.holdout, []),
    ],
)
def test_set_takes_toml_or_a_bare_word(override, read, expected, tmp_path):
    assert read(load_profile(write_profile(tmp_path), [override])) == expected


@pytest.mark.parametrize("override", ["steps", "=5", "benchmark.tasks.7.steps=1", "model.name.x=1"])
def test_a_set_that_points_nowhere_is_refused(override, tmp_path):
    assert refusal(write_profile(tmp_path), override).startswith("--set ")


@pytest.mark.parametrize("named", ["name = 'picca'", ""])
def test_setting_another_method_drops_the_keys_of_the_files_method(named, tmp_path):
    profile = write_profile(tmp_path, f"{TWO_TASKS}[method]\n{named}\nguard = 7")
    assert load_profile(profile, ["method.name=lora"]).method.name == "lora"
    assert load_profile(profile, ["method.name=picca"]).method.guard == 7


def test_a_length_that_is_set_replaces_the_files_length_in_the_other_unit(tmp_path):
    profile = write_profile(tmp_path, TWO_TASKS.replace('"a"', '"a"\nsteps = 3') + "[train]\nepochs = 2")
    loaded = load_profile(profile, ["train.steps=5", "benchmark.tasks.0.epochs=1"])
    assert (loaded.train.steps, loaded.train.epochs) == (5, None)
    assert (loaded.benchmark.tasks[0].steps, loaded.benchmark.tasks[0].epochs) == (None, 1)


def test_paths_start_at_the_profile_unless_typed_in_a_shell(tmp_path, monkeypatch):
    profile = write_profile(tmp_path / "profiles", TWO_TASKS.replace('"a"', '"a"\npath = "parts"'))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PICCA_DATA", "data")
    benchmark = load_profile(profile, ["benchmark.tasks.1.path=here"]).benchmark
    assert [task.path for task in benchmark.tasks] == [f"{tmp_path}/profiles/parts", f"{tmp_path}/here"]
    assert benchmark.root == f"{tmp_path}/data"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (limits.PROFILE_BYTES + 1), f"limit is {limits.PROFILE_BYTES:,}"),
        ("".join(f"[[benchmark.tasks]]\nname='t{n}'\n" for n in range(limits.TASKS)), "limit is 1,000"),
        ("[[benchmark.tasks]]\nname = 'd'\nparts = 1000", "limit is 1,000"),
        (f"[[benchmark.tasks]]\nname = '{'n' * 201}'", "at most 200 characters"),
        ("deep = " + "[" * 100_000, "profile.toml: not"),
        ("huge = " + "9" * 100_000, "profile.toml: not"),
        ("".join(f"key{n} = 1\n" for n in range(20_000)), "key0 is not a known key"),
    ],
    ids=["bytes", "tasks", "parts", "name", "nesting", "digits", "keys"],
)
def test_input_past_a_limit_is_refused_in_few_words(text, message, tmp_path):
    told = refusal(write_profile(tmp_path, TWO_TASKS + text))
    assert message in told
    assert len(told.splitlines()) <= 20
    assert max(map(len, told.splitlines())) < 500
