"""What a release's commands printed for its stored runs, today's commands print for them too."""

import json
from pathlib import Path

import pytest
import torch

import picca_engine
from picca_engine.contract.breakdown import read_breakdown
from picca_engine.contract.run_folder import RunFolder
from tests.formats.samples import COMMANDS, HOMES, unpack, write_inputs
from tests.support.commands import completed

RELEASE = Path(__file__).parent / "e756f79"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("released")).parent
    for name in ("finished", "continued", "export"):
        unpack(RELEASE / name, folder)
    return folder


def assert_holds(now, then, at=""):
    """Later releases may add keys. Numbers are equal up to another machine's rounding."""
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key], f"{at}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), at
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{at}.{index}")
    else:
        assert now == (pytest.approx(then, rel=2e-3, abs=2e-3) if isinstance(then, float) else then), at


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_prints_what_it_did(folder, name):
    result = completed(*COMMANDS[name].split(), "--json", cwd=folder, fork_jobs=True)
    assert result.code == 0, result.err
    stored = (RELEASE / "outputs" / f"{name}.json").read_text().replace(HOMES[-1], str(folder))
    stored = stored.replace("the untrained model", "the base model")
    stored = stored.replace("its untrained model", "its base model")
    assert_holds(result.lines, [json.loads(line) for line in stored.splitlines()])


def test_the_export_classifies_as_predict_did(folder):
    lines = [json.loads(line) for line in (RELEASE / "outputs/predict.json").read_text().splitlines()]
    model = picca_engine.load_checkpoint(folder / "export")
    stored = [{guess["label"]: guess["score"] for guess in line["after"]} for line in lines]
    wanted = torch.tensor([[scores[name] / 100 for name in model.classes] for scores in stored])
    scores = model.classify([folder / line["image"] for line in lines])
    torch.testing.assert_close(scores, wanted, atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["finished", "stopped", "continued"])
def test_every_seal_holds_as_it_was_written(name):
    run = RunFolder(RELEASE / name)
    stored = json.loads(run.summary_file.read_text()) | {"run_dir": str(run.path)}
    assert_holds(run.summary(), stored)
    assert run.profile().head.name == "gaussian"
    assert len(list(picca_engine.read_run(run.path).events())) == run.events_file.read_bytes().count(b"\n")
    low = read_breakdown(run, 0).sets["low"]
    assert 100 * low.hits / low.images == pytest.approx(stored["matrix"][0][0])
