"""The default model with its real weights. It skips unless they have been downloaded."""

import open_clip
import pytest
from torch import nn
from torch.testing import assert_close

import picca_engine
from picca_engine.models.factory import check_model
from picca_engine.settings.profile import ModelSettings
from tests.models import plain_user
from tests.support.engine import train
from tests.support.tiny import write_digit_task, write_tiny_profile

DEFAULT = ModelSettings()


@pytest.mark.skipif(
    "not downloaded" in check_model(DEFAULT, download=False),
    reason="`picca-tui check xtail --download` fetches CLIP's weights",
)
def test_a_run_begins_as_open_clip_s_own_model_and_its_export_is_the_trained_one(
    tmp_path, photos, monkeypatch
):
    # Drawing random weights takes longer than loading the real ones over them.
    monkeypatch.setattr(nn.Linear, "reset_parameters", lambda _: None)
    monkeypatch.setattr(nn.init, "normal_", lambda tensor, **_: tensor)
    task = {"name": "digits", "path": str(write_digit_task(tmp_path / "digits", (0, 1), train=2, test=1))}
    profile = write_tiny_profile(
        tmp_path,
        (),
        model={"name": DEFAULT.name, "pretrained": DEFAULT.pretrained},
        benchmark={"tasks": [task], "holdout": []},
        monitor={"enabled": False},
    )
    run = train(profile, "method.name=lora", "train.steps=6", "train.learning_rate=0.003")
    model = picca_engine.load_model(run.path, device="cpu")
    embedded = [
        (each.embed_images(photos), each.embed_texts(plain_user.TEXTS)) for each in (model.untrained, model)
    ]

    net, _, preprocess = open_clip.create_model_and_transforms(DEFAULT.name, DEFAULT.pretrained)
    tokenizer = open_clip.get_tokenizer(DEFAULT.name)
    assert_close(embedded[0], plain_user.embeddings(photos, net.eval(), preprocess, tokenizer))
    assert model.untrained.classify(photos, ["flower", "pagoda"]).argmax(dim=1).tolist() == [0, 1]

    picca_engine.export(run.path, tmp_path / "exported")
    exported = plain_user.load(f"local-dir:{tmp_path / 'exported'}")
    assert_close(embedded[1], plain_user.embeddings(photos, **exported))
    assert (embedded[1][0] - embedded[0][0]).norm() > 0.01
