import open_clip
import pytest
import torch

import picca_engine
from tests.support.engine import train
from tests.support.libraries import write_model
from tests.support.steps import quickly
from tests.support.tiny import write_tiny_profile


@pytest.fixture
def profile(tmp_path):
    model = write_model("open_clip-clip", tmp_path / "base")
    return write_tiny_profile(tmp_path, ("low", "mid"), model=model, train={"steps": 10})


def audited(picca, *arguments, code=0):
    result = picca("audit", *arguments, "--json")
    assert result.code == code, result.err
    return result.lines[0]["figures"]


def test_a_model_has_not_drifted_from_itself(picca, profile):
    figures = audited(
        picca, "base", "--base", "base", "--pairs", "data/low", "--require", "accuracy_change==0"
    )
    assert [figures[key] for key in ("image_angle", "text_angle", "spectral")] == pytest.approx(
        [0] * 3, abs=0.01
    )
    assert [figures["image_cka"], figures["text_cka"]] == pytest.approx([1, 1])


def test_lora_drifts_more_than_picca(picca, profile):
    plain, held = (
        audited(picca, train(profile, *quickly(profile, method)).path) for method in ("lora", "picca")
    )
    assert plain["text_angle"] > held["text_angle"] > 0


def test_a_checkpoint_from_open_clip_s_own_trainer_can_fail_a_requirement(picca, profile, tmp_path):
    """Only its image tower has changed."""
    net = open_clip.create_model(f"local-dir:{tmp_path / 'base'}")
    noise = torch.Generator().manual_seed(0)
    net.visual.proj.data += 0.2 * torch.randn(net.visual.proj.shape, generator=noise)
    state = {f"module.{name}": tensor for name, tensor in net.state_dict().items()}
    torch.save({"epoch": 3, "name": "theirs", "state_dict": state}, tmp_path / "epoch_3.pt")
    arguments = ("epoch_3.pt", "--base", "base", "--pairs", "data/low", "--require", "image_angle<=1")
    figures = audited(picca, *arguments, code=3)
    assert figures["image_angle"] > 10
    assert figures["image_cka"] < 0.999 < figures["text_cka"]


def test_a_run_is_audited_in_its_own_label_space_with_its_head_and_keeps_the_verdict(picca, profile):
    run = train(
        profile, "method.name=lora", "benchmark.protocol=xtail", "head.name=ridge", "head.features=64"
    )
    result = picca(
        "audit", run.path, "--pairs", "low", "--pairs", "rest", "--require", "accuracy>100", "--json"
    )
    assert result.code == 3, result.err
    figures = [
        [one["figures"][key] for key in ("base_accuracy", "accuracy")] for one in result.lines[0]["sets"]
    ]
    summary = run.summary()
    assert figures == [
        [summary["zero_shot"][0], summary["matrix"][-1][0]],
        [*summary["holdout"]["rest"].values()],
    ]
    assert "in the audit on low, rest" in picca("runs").out
    picca_engine.export(run.path, profile.parent / "out", force=True)
    assert (
        audited(picca, profile.parent / "out", "--base", run.path, "--pairs", "low")["accuracy"]
        == figures[0][1]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["elsewhere"], "say what it was fine-tuned from"),
        (["a", "--base", "bridge", "--pairs", "dtd", "--require", "acuracy>1"], "did you mean accuracy?"),
    ],
)
def test_bad_input_is_refused_before_a_model_is_loaded(picca, arguments, message):
    result = picca("audit", *arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
