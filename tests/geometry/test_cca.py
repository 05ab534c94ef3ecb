import numpy as np
import pytest
import torch
from sklearn.cross_decomposition import CCA
from sklearn.datasets import load_digits

from picca_engine.geometry.cca import (
    Covariances,
    Measured,
    align,
    decompose,
    hold,
    live_directions,
    orthonormal,
    projector,
    random_sketch,
    whitener,
)
from picca_engine.geometry.drift import Probe, principal_angles
from picca_engine.methods.picca.memory import SecondMoment
from picca_engine.models.adapters import squared_change

K = 5


@pytest.fixture
def halves():
    """The upper and lower halves of real handwritten digits, less the pixels that hardly vary."""
    pixels = torch.from_numpy(load_digits().data)
    return tuple(half[:, half.std(dim=0).argsort()[-16:]] for half in (pixels[:, :32], pixels[:, 32:]))


def noise(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_correlations_agree_with_scikit_learn(halves):
    left, right = CCA(K, max_iter=5000, tol=1e-12).fit_transform(*(half.numpy() for half in halves))
    theirs = [np.corrcoef(left[:, index], right[:, index])[0, 1] for index in range(K)]
    assert decompose(Covariances.of(*halves), 1e-9, K).correlations.tolist() == pytest.approx(
        theirs, abs=1e-5
    )


def test_texts_that_differ_only_by_rounding_have_no_correlation_and_raise_nothing():
    images = noise(2, 64).float()
    for seed in range(200):
        text = noise(1, 64, seed=seed).float() / 8
        texts = torch.cat([text, torch.where(noise(1, 64, seed=-seed) > 0, text.nextafter(2 * text), text)])
        assert decompose(Covariances.of(images, texts), 1e-3, K).correlations.max() < 1e-3


def test_a_large_mean_changes_no_correlation_in_single_precision(halves):
    exact = decompose(Covariances.of(*halves), 0.01, K).correlations
    shifted = decompose(Covariances.of(*(half.float() + 1000 for half in halves)), 0.01, K).correlations
    torch.testing.assert_close(shifted.double(), exact, atol=1e-4, rtol=0)


def test_the_step_form_has_the_exact_value_and_gradient_just_after_a_refresh(halves):
    images, texts = halves[0].clone().requires_grad_(), halves[1]
    covariances, ridge, sketch = Covariances.of(images, texts), 0.1, torch.eye(16, dtype=torch.float64)
    whitened = whitener(covariances.vv, ridge) @ covariances.vt @ whitener(covariances.tt, ridge)
    left, exact, right = torch.linalg.svd(whitened)
    fast = align(Measured(covariances), hold(decompose(covariances, ridge, K), sketch, sketch), ridge)

    torch.testing.assert_close(fast.correlations, exact[:K])
    gradients = [torch.autograd.grad(rho[:K].sum(), images, retain_graph=True) for rho in (fast[0], exact)]
    torch.testing.assert_close(*gradients)
    assert principal_angles(fast.image_span.detach(), left[:, :K].detach()).max() < 1e-3
    assert principal_angles(fast.text_span.detach(), right[:K].T.detach()).max() < 1e-3


def test_few_classes_give_one_direction_fewer():
    labels = torch.arange(200) % 4
    texts = noise(4, 16)[labels]
    frame = decompose(Covariances.of(texts + noise(200, 16, seed=1), texts), 0.01, 8)
    assert live_directions(frame.correlations) == 3


@pytest.mark.parametrize("kind", ["gaussian", "hadamard"])
@pytest.mark.parametrize(("d", "h"), [(64, 16), (384, 192), (24, 24)])
def test_sketches_are_orthonormal(kind, d, h):
    sketch = random_sketch(kind, d, h, np.random.default_rng(0))
    torch.testing.assert_close(sketch.T @ sketch, torch.eye(h), atol=1e-5, rtol=0)


def test_a_projector_depends_on_the_span_alone():
    basis = noise(32, 4)
    mixed = basis @ noise(4, 4, seed=1)
    torch.testing.assert_close(
        projector(orthonormal(mixed)), projector(orthonormal(basis)), atol=1e-5, rtol=0
    )


def test_a_known_turn_is_measured_in_degrees():
    turn = torch.tensor(30.0).deg2rad()
    old = torch.eye(4)[:, :2]
    new = torch.tensor([[1, 0], [0, turn.cos()], [0, turn.sin()], [0, 0]])
    assert principal_angles(old, new).tolist() == pytest.approx([0, 30], abs=1e-3)


def test_the_probe_sees_which_tower_moved(halves):
    images, texts = (half.float() for half in halves)
    probe = Probe(images, texts, K)
    still = probe.measure(images, texts)
    moved = probe.measure(images @ torch.linalg.qr(noise(16, 16)).Q.float(), texts)
    assert still.image_angles.max() < 0.01
    assert moved.image_angles.mean() > 20
    assert moved.text_angles.max() < 0.1


@pytest.mark.parametrize("rows", [5, 200])
def test_a_root_adds_its_rows_second_moment_to_the_earlier_one(rows):
    inputs, earlier, moment = noise(rows, 12).float(), noise(12, 12, seed=1).float(), SecondMoment()
    for chunk in inputs.split(7):
        moment.add(chunk[:, None])
    root = moment.root(12, earlier, torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        root @ root.T, inputs.T @ inputs / rows + earlier @ earlier.T, atol=1e-3, rtol=0
    )


def test_the_distance_between_updates_needs_only_their_factors():
    now, before = (noise(9, 3), noise(3, 7, seed=1)), (noise(9, 3, seed=2), noise(3, 7, seed=3))
    torch.testing.assert_close(
        squared_change(now, before), (now[0] @ now[1] - before[0] @ before[1]).square().sum()
    )
    assert squared_change(now, now) == 0


def test_long_columns_of_low_rank_have_a_basis_and_a_finite_gradient():
    """As ten classes give against a certificate of 64 directions."""
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(256, 9)).Q
    spanning = (basis @ (3 * torch.randn(9, 64))).requires_grad_()
    found = projector(orthonormal(spanning))
    torch.testing.assert_close(found @ basis, basis, atol=1e-3, rtol=0)
    assert torch.autograd.grad(found[0].sum(), spanning)[0].isfinite().all()
