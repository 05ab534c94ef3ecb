"""The default model with its real weights. It skips unless they have been downloaded."""

import open_clip
import pytest
from torch.testing import assert_close

import picca_engine
from picca_engine.models.factory import check_model
from picca_engine.settings.profile import ModelSettings
from tests.models import plain_user
from tests.support.engine import train
from tests.support.tiny import write_tiny_profile

DEFAULT = ModelSettings()


@pytest.mark.skipif(
    "not downloaded" in check_model(DEFAULT, download=False),
    reason="`picca-tui check xtail --download` fetches CLIP's weights",
)
def test_a_run_begins_as_open_clip_s_own_model_and_its_export_is_the_trained_one(tmp_path, photos):
    model = {"name": DEFAULT.name, "pretrained": DEFAULT.pretrained}
    profile = write_tiny_profile(tmp_path, ("low",), model=model, monitor={"enabled": False})
    run = train(profile, "method.name=lora", "train.steps=10", "benchmark.shots=2")
    ours = picca_engine.load_model(run.path, device="cpu")
    found = [(one.embed_images(photos), one.embed_texts(plain_user.TEXTS)) for one in (ours.untrained, ours)]

    net, _, preprocess = open_clip.create_model_and_transforms(DEFAULT.name, DEFAULT.pretrained)
    tokenizer = open_clip.get_tokenizer(DEFAULT.name)
    assert_close(found[0], plain_user.embeddings(photos, net.eval(), preprocess, tokenizer))
    assert ours.untrained.classify(photos, ["flower", "pagoda"]).argmax(dim=1).tolist() == [0, 1]

    picca_engine.export(run.path, tmp_path / "exported")
    exported = plain_user.load(f"local-dir:{tmp_path / 'exported'}")
    assert_close(found[1], plain_user.embeddings(photos, **exported))
    assert (found[1][0] - found[0][0]).norm() > 0.01
