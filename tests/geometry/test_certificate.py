import numpy as np
import pytest
import torch
from torch.nn import functional

from picca_engine.geometry.cca import (
    Covariances,
    Measured,
    align,
    decompose,
    hold,
    mean_variance,
    orthonormal,
)
from picca_engine.geometry.certificate import Transport, Transported, anchor_covariances, certify
from picca_engine.geometry.drift import principal_angles
from picca_engine.methods.base import RunningState

D, K = 32, 6


def noise(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def embeddings(rows, seed, mean=0.0):
    """Unit rows with a falling spectrum. A large `mean` puts them in a narrow cone, as CLIP's are."""
    return functional.normalize(noise(rows, D, seed=seed) * torch.linspace(1, 0.2, D) + mean)


def certificate_of(reference, k=K, h=16):
    options = {"relative_ridge": 0.385, "sketch": "gaussian", "shared_sketch": True}
    return certify(reference, k=k, h=h, rng=np.random.default_rng(0), **options)


def aligned(certificate, view):
    frame = decompose(view.covariances(), certificate.ridge, K)
    return align(view, hold(frame, certificate.image_sketch, certificate.text_sketch), certificate.ridge)


def losses(certificate, view):
    now = aligned(certificate, view)
    spans = orthonormal(now.image_span), orthonormal(now.text_span)
    return certificate.target.spectral_loss(now.correlations, 0.2), certificate.target.subspace_loss(*spans)


def transport(before, after, ridge):
    return Transport.fit(before, after, ridge, RunningState().averages("", 1.0, before.device))


@pytest.mark.parametrize("mean", [0.0, 3.0])
def test_transported_losses_are_zero_for_the_untouched_model_on_any_data_and_grow_as_it_moves(mean):
    reference = anchor_covariances(embeddings(500, 0, mean))
    certificate, ridge = certificate_of(reference), mean_variance(reference.tt)
    images, texts = embeddings(20, 1, -mean), embeddings(20, 2, mean)

    def after_moving(size):
        moved = functional.normalize(texts + size * texts.std(dim=0) * noise(20, D, seed=3))
        view = Transported(reference, transport(images, images, ridge), transport(texts, moved, ridge))
        return torch.stack(losses(certificate, view))

    still, slight, far = map(after_moving, (0.0, 0.1, 0.5))
    assert still.max() < 1e-6
    assert (slight > 10 * still).all()
    assert (far > 3 * slight).all()


def test_the_literal_losses_are_large_on_other_data_before_any_training():
    texts, others = embeddings(500, 0), embeddings(500, 1).flip(1)
    certificate = certificate_of(Covariances.of(texts + 0.2 * noise(500, D, seed=2), texts))
    _, subspace = losses(certificate, Measured(Covariances.of(others + 0.2 * noise(500, D, seed=3), others)))
    assert subspace > K / 2


def test_transport_carries_covariances_through_a_linear_change_seen_on_other_data():
    images, texts, seen = embeddings(300, 0), embeddings(300, 1), embeddings(300, 2)
    image_map, text_map = (torch.eye(D) + 0.05 * noise(D, D, seed=seed) for seed in (3, 4))
    view = Transported(
        Covariances.of(images, texts),
        transport(seen, seen @ image_map, 1e-8),
        transport(seen, seen @ text_map, 1e-8),
    )
    for ours, true in zip(
        view.covariances(), Covariances.of(images @ image_map, texts @ text_map), strict=True
    ):
        torch.testing.assert_close(ours, true, atol=1e-5, rtol=0)


def test_thin_products_equal_those_of_the_full_covariances():
    reference = anchor_covariances(embeddings(500, 0))
    towers = [transport(embeddings(20, seed), embeddings(20, seed + 1), 0.01) for seed in (1, 3)]
    view, a, b = Transported(reference, *towers), noise(D, K, seed=5), noise(D, K, seed=6)
    for thin, full in zip(view.products(a, b), Measured(view.covariances()).products(a, b), strict=True):
        torch.testing.assert_close(thin, full, atol=1e-5, rtol=1e-4)


def test_a_refresh_ignores_the_signs_and_rotation_of_the_new_basis():
    reference = anchor_covariances(embeddings(500, 0))
    certificate = certificate_of(reference)
    now = aligned(certificate, Measured(reference))
    turned = now._replace(image_span=-now.image_span, text_span=now.text_span @ noise(K, K, seed=1))
    refreshed = certificate.target.refreshed(turned, 0.5)
    assert principal_angles(refreshed.image_basis, certificate.target.image_basis).max() < 0.1
    assert principal_angles(refreshed.text_basis, certificate.target.text_basis).max() < 0.1


def test_the_prompt_loss_counts_distance_and_spread():
    target = certificate_of(anchor_covariances(embeddings(500, 0))).target
    other = orthonormal(noise(16, K, seed=1))
    agreeing, split = torch.stack([other, other]), torch.stack([other, target.text_basis])
    assert target.prompt_loss(torch.stack([target.text_basis] * 2), 1.0) < 1e-8
    assert target.prompt_loss(agreeing, 1.0) == pytest.approx(target.prompt_loss(agreeing, 0.0).item())
    assert target.prompt_loss(split, 1.0) == pytest.approx(2 * target.prompt_loss(split, 0.0).item())


def test_k_and_h_are_capped_to_fit_the_model():
    target = certificate_of(anchor_covariances(embeddings(500, 0)), k=64, h=256).target
    assert target.image_basis.shape == (D, D // 2)
