"""What `picca-paper` makes its certificate from."""

import pytest
import torch

from picca_engine.data.stream import load_pairs
from picca_engine.data.tasks import pair_texts
from picca_engine.errors import InputError
from picca_engine.methods.anchors import anchor_names
from picca_engine.methods.registry import check_method
from picca_engine.settings.loading import load_profile


@torch.no_grad()
def embedded(model, texts, images=None):
    """(images, texts). Without images, the texts stand in for them."""
    texts = model.embed_texts(model.prepare_texts(texts))
    if images is None:
        return texts, texts
    pixels = torch.stack([model.backbone.resizer(image.open()) for image in images])
    return model.embed_images(model.prepare_images(pixels)), texts


@pytest.mark.parametrize("reading", ["first-task", "reference", "anchors"])
def test_the_certificate_has_the_covariance_of_its_reading_s_pairs(workbench, tiny, anchors, reading):
    rest = tiny.parent / "data" / "rest"
    own = f"method.reference={rest}" if reading == "reference" else f"method.reading={reading}"
    bench = workbench("picca-paper", anchors, own)
    batch, first, other = bench.begin(0), bench.tasks[0], load_pairs(str(rest), None)
    pairs = {
        "first-task": (pair_texts(first, first.train), first.train.images),
        "reference": (pair_texts(other, other.test), other.test.images),
        "anchors": ([f"a photo of a {name}." for name in anchor_names(bench.method.settings.anchors)],),
    }
    images, texts = embedded(bench.model, *pairs[reading])
    expected = torch.cat([images, texts], dim=1).T.cov(correction=0)[: bench.model.dim, bench.model.dim :]
    torch.testing.assert_close(bench.method.certificate().reference.vt, expected, rtol=1e-2, atol=1e-6)
    losses = bench.method.losses(batch)
    assert all(all(bench.gradient_norms(losses[name]).values()) for name in ("spec", "sub", "pi"))


def test_missing_anchors_are_refused_before_training(tiny, tmp_path):
    overrides = ["method.name=picca-paper", "method.reading=anchors", f"method.anchors={tmp_path / 'gone'}"]
    with pytest.raises(InputError, match=r"method\.anchors: .* cannot be read"):
        check_method(load_profile(tiny, overrides))
