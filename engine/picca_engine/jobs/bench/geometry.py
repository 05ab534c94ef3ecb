"""The certificate's losses with their backward pass: ours against eigh and SVD under autograd.

Both sides get the same embeddings and keep the same running statistics. No tower runs.
"""

import statistics
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.devices.placement import Placement, generator
from picca_engine.devices.recording import Recorder
from picca_engine.errors import Progress
from picca_engine.geometry.cca import Covariances, orthonormal, whitener
from picca_engine.geometry.certificate import Certificate, anchor_covariances, certify
from picca_engine.jobs.bench.clock import Clock, alternate, ratio
from picca_engine.methods.base import RunningState
from picca_engine.methods.picca.terms import Move, Moves, TransportedLosses
from picca_engine.settings.methods import PiccaSettings, turned_on
from picca_engine.settings.profile import Profile

ANCHORS = 1000
MOVEMENT = 0.1


class LiteralLosses(TransportedLosses):
    """Forms the covariances, whitens them by eigh and takes M's SVD, at every step."""

    def evaluate(self, moves: Moves, running: RunningState, step: int) -> dict[str, Tensor]:
        settings, certificate, target = self.settings, self.certificate, self.certificate.target
        covariances = self.unperturbed_view(moves, running).covariances()
        correlations, image_basis, text_basis = _sketched_cca(covariances, certificate)
        losses = {
            "spec": settings.lambda1 * target.spectral_loss(correlations, settings.xi),
            "sub": settings.lambda2 * target.subspace_loss(image_basis, text_basis),
        }
        if "perturbed" in moves:
            text_bases = _sketched_cca(self.perturbed_views(moves, running).covariances(), certificate)[2]
            losses["pi"] = settings.lambda3 * target.prompt_loss(text_bases, settings.eta)
        return losses


class Geometry:
    """`picca`'s certificate losses, on random embeddings of unit length that training has moved a little."""

    kind = TransportedLosses

    def __init__(
        self, settings: PiccaSettings, dim: int, batch: int, placement: Placement, *, recorded: bool = False
    ) -> None:
        self.running = RunningState()
        self.step = 0
        self._recorder = Recorder()
        self._recorder.enabled = recorded
        self._finite = torch.ones((), dtype=torch.bool, device=placement.device)
        draws = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return placement.put(functional.normalize(torch.randn(*shape, dim, generator=draws), dim=-1))

        self.certificate = certify(
            anchor_covariances(draw(ANCHORS)),
            k=settings.k,
            h=settings.h,
            relative_ridge=settings.ridge,
            sketch=settings.sketch,
            shared_sketch=True,
            rng=generator(0, "sketch"),
        )
        self.losses = self.kind(self.certificate, settings, self.running, placement.saves_launches)
        shapes: dict[str, tuple[int, ...]] = {"image": (batch,), "text": (settings.anchors_per_step,)}
        if settings.holds_prompts_to_certificate:
            names = settings.perturbed_anchors + settings.perturbed_names
            shapes["perturbed"] = (settings.perturbations, names)
        self.moves = {}
        for group, shape in shapes.items():
            before = draw(shape[-1])
            self.moves[group] = Move(before, (before + MOVEMENT * draw(*shape)).requires_grad_())

    def take_step(self) -> dict[str, Tensor]:
        with self._recorder.step():
            losses = self.losses(self.moves, self.step, self._recorder)
        moved = [after for _, after in self.moves.values()]
        torch.autograd.grad(torch.stack(list(losses.values())).sum(), moved, allow_unused=True)
        self.running.commit(self._finite)
        self.step += 1
        return losses


class LiteralGeometry(Geometry):
    kind = LiteralLosses


def _sketched_cca(covariances: Covariances, certificate: Certificate) -> tuple[Tensor, Tensor, Tensor]:
    ridge = certificate.ridge
    k = len(certificate.target.correlations)
    whitened = whitener(covariances.vv, ridge) @ covariances.vt @ whitener(covariances.tt, ridge)
    left, values, right = torch.linalg.svd(whitened)
    return (
        values[..., :k],
        orthonormal(certificate.image_sketch.mT @ left[..., :k]),
        orthonormal(certificate.text_sketch.mT @ right.mT[..., :k]),
    )


def time_geometry(
    profile: Profile, dim: int, clock: Clock, rounds: int, progress: Progress
) -> dict[str, Any]:
    """Times both forms. A round of `picca`'s is a whole refresh interval, the refresh included."""
    settings = profile.method
    batch = profile.train.batch_size
    placement = clock.placement
    assert isinstance(settings, PiccaSettings)
    if not (settings.lambda1 or settings.lambda2):
        settings = settings.model_copy(
            update={key: turned_on(settings, key) for key in ("lambda1", "lambda2")}
        )
    picca = Geometry(
        settings, dim, batch, placement, recorded=placement.on_cuda and profile.train.cuda_graphs
    )
    literal = LiteralGeometry(settings, dim, batch, placement)
    interval = settings.refresh_every
    refreshes = []

    def one_interval() -> float:
        first = clock.time(picca.take_step)
        rest = clock.time(lambda: [picca.take_step() for _ in range(interval - 1)])
        refreshes.append(max(0.0, first - rest / max(interval - 1, 1)))
        return (first + rest) / interval

    contenders = {"plain": lambda: clock.time(literal.take_step), "picca": one_interval}
    alternate(contenders, 1, "warming up the geometry", progress)
    times = alternate(contenders, rounds, "timing the geometry", progress)
    medians = {name: statistics.median(ms) for name, ms in times.items()}
    return {
        "geometry_speedup": ratio(times["plain"], times["picca"]),
        "geometry_ms": medians | {"refresh": statistics.median(refreshes[1:])},
    }
