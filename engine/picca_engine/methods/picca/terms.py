"""PI-CCA's losses: the certificate's terms, feature distillation, the guard and the boundary."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from picca_engine.devices.recording import Recorder, Tensors
from picca_engine.geometry.cca import (
    LEAST_ITERATED_RIDGE,
    Covariances,
    Held,
    View,
    align,
    centred,
    decompose,
    hold,
    mean_variance,
    orthonormal,
    text_span,
    with_ridge,
)
from picca_engine.geometry.certificate import Certificate, Target, Transport, Transported
from picca_engine.methods.base import RunningState, prefixed, under
from picca_engine.methods.layer_inputs import input_name
from picca_engine.models.adapters import Adapters, squared_change
from picca_engine.settings.methods import CertificateSettings, PiccaSettings


class Move(NamedTuple):
    """Some embeddings, (..., n, d), as they should stay and as the adapters make them now."""

    before: Tensor
    after: Tensor


Moves = Mapping[str, Move]
"""The moves of "image", "text" and, for L_pi against the certificate, "perturbed", with `after` (m, n, d)."""

# The parts of the running state that these losses read.
STATE = ("image.", "text.", "perturbed.", "frame.", "perturbed frame.", "target.")
MEASURED = "measured."
"""The prefix in the running state of the last step's spectrum and subspaces, which the dashboard shows."""


def feature_distillation(move: Move) -> Tensor:
    return (move.after - move.before).square().sum(dim=1).mean()


def score_change(moved: Tensor, covariance: Tensor) -> Tensor:
    """The variance of the change in a moved embedding's scores, over partners with this covariance.

    Feature distillation pays for a move in any direction. This is cheap where the partners hardly read.
    Both are equal for a move in a random direction.
    """
    return ((moved @ covariance) * moved).sum(dim=-1).mean() / mean_variance(covariance).clamp(min=1e-9)


def wording_change(prompts: Tensor, image_covariance: Tensor) -> Tensor:
    """L_pi from some names in their usual wording and in m others, (1 + m, n, d).

    The usual prompts lead, so that the others take up what the task teaches and do not hold it back.
    A shift that all names of a wording share changes no ranking.
    """
    return score_change(centred(prompts[1:] - prompts[:1].detach()), image_covariance)


def text_score_change(texts: Move, images: Tensor) -> Tensor:
    """`score_change` for moved texts, and these images. A move that all texts share changes no ranking."""
    return images.shape[1] * (images @ centred(texts.after - texts.before).T).square().mean()


class CertificateLosses:
    """The losses of a view against a certificate. Frames and the refreshed target live in `running`."""

    def __init__(
        self, certificate: Certificate, settings: CertificateSettings, running: RunningState, iterates: bool
    ) -> None:
        """`iterates` whitens without eigh, which would make a GPU's host wait."""
        self.iterates = iterates
        self.issued, self.settings, self.running = certificate, settings, running
        for name, value in prefixed("target.", certificate.target._asdict()).items():
            running.values.setdefault(name, value)

    @property
    def target(self) -> Target:
        return Target(**under("target.", self.running.values))

    @property
    def needs_alignment(self) -> bool:
        return bool(
            self.settings.lambda1 or self.settings.lambda2 or (self.settings.alpha and self.settings.lambda3)
        )

    def alignment(self, view: View, step: int) -> dict[str, Tensor]:
        """L_spec and L_sub, weighted."""
        settings, target = self.settings, self.target
        losses = {}
        now = align(view, self._held("frame.", view, step), self.issued.ridge)
        bases = orthonormal(torch.stack([now.image_span, now.text_span]))
        self._propose(MEASURED, Target(now.correlations, *bases))
        if settings.lambda1:
            losses["spec"] = settings.lambda1 * target.spectral_loss(now.correlations, settings.xi)
        if settings.lambda2:
            losses["sub"] = settings.lambda2 * target.subspace_loss(*bases)
        if settings.alpha:
            self._propose("target.", target.refreshed(now, settings.alpha))
        return losses

    def prompts(self, views: View, step: int) -> dict[str, Tensor]:
        """L_pi, weighted, from a batch of views: one for each perturbation."""
        bases = orthonormal(text_span(views, self._held("perturbed frame.", views, step)))
        return {"pi": self.settings.lambda3 * self.target.prompt_loss(bases, self.settings.eta)}

    def _held(self, prefix: str, view: View, step: int) -> Held:
        kept = under(prefix, self.running.values)
        if kept and step % self.settings.refresh_every:
            return Held(**kept)
        with torch.no_grad():
            # eigh raises on NaN. The loss will be NaN too, and the step is then skipped.
            pairs = zip(view.covariances(), self.issued.reference, strict=True)
            finite = Covariances(*(torch.where(now.isfinite().all(), now, issued) for now, issued in pairs))
            iterate = self.iterates and self.settings.ridge >= LEAST_ITERATED_RIDGE
            frame = decompose(finite, self.issued.ridge, len(self.target.correlations), iterate=iterate)
            held = hold(frame, self.issued.image_sketch, self.issued.text_sketch)
        if kept:
            self._propose(prefix, held)
        else:
            self.running.values |= prefixed(prefix, held._asdict())
        return held

    def _propose(self, prefix: str, tensors: Held | Target) -> None:
        for name, value in prefixed(prefix, tensors._asdict()).items():
            self.running.propose(name, value)


class TransportedLosses:
    """The certificate's three losses during one task, from how the adapters have moved some embeddings."""

    def __init__(
        self, certificate: Certificate, settings: PiccaSettings, running: RunningState, iterates: bool
    ) -> None:
        self._iterates = iterates
        self.certificate, self.settings, self.running = certificate, settings, running
        self._ridge = settings.transport_ridge * mean_variance(certificate.reference.tt).clamp(min=1e-9)

    def __call__(self, moves: Moves, step: int, recorder: Recorder) -> dict[str, Tensor]:
        """Returns the weighted losses. On a GPU, the steps between refreshes replay a CUDA graph."""
        settings = self.settings
        has_terms = settings.lambda1 or settings.lambda2 or "perturbed" in moves
        if not (recorder.replays("geometry") and has_terms and step % settings.refresh_every):
            return self.evaluate(moves, self.running, step)
        state = {name: value for name, value in self.running.values.items() if name.startswith(STATE)}
        inputs = prefixed("state.", state)
        for group, (before, after) in moves.items():
            inputs |= {f"before.{group}": before, f"after.{group}": after}
        function = partial(self._without_effects, step=step)
        losses, (names, proposed) = recorder.run("geometry", function, inputs, self)
        self.running.proposed |= proposed
        return dict(zip(names, losses.unbind(), strict=True))

    def evaluate(self, moves: Moves, running: RunningState, step: int) -> dict[str, Tensor]:
        terms = CertificateLosses(self.certificate, self.settings, running, self._iterates)
        losses: dict[str, Tensor] = {}
        if terms.needs_alignment:
            losses |= terms.alignment(self.unperturbed_view(moves, running), step)
        if "perturbed" in moves:
            losses |= terms.prompts(self.perturbed_views(moves, running), step)
        return losses

    def unperturbed_view(self, moves: Moves, running: RunningState) -> Transported:
        image, text = (self._transport(group, *moves[group], running) for group in ("image", "text"))
        return Transported(self.certificate.reference, image, text)

    def perturbed_views(self, moves: Moves, running: RunningState) -> Transported:
        before, after = map(centred, moves["perturbed"])
        transport = self._transport("perturbed", before, after, running)
        return Transported(self.certificate.reference, None, transport)

    def _transport(self, group: str, before: Tensor, after: Tensor, running: RunningState) -> Transport:
        return Transport.fit(
            before, after, self._ridge, running.averages(group, self.settings.beta, after.device)
        )

    def _without_effects(self, inputs: Tensors, step: int) -> tuple[Tensor, object]:
        after = under("after.", inputs)
        running = RunningState()
        running.values = under("state.", inputs)
        moves = {group: Move(before, after[group]) for group, before in under("before.", inputs).items()}
        losses = self.evaluate(moves, running, step)
        return torch.stack(list(losses.values())), (list(losses), running.proposed)


class _Group(NamedTuple):
    """Layers of one shape, so that a step takes a few large products and not hundreds of small ones."""

    layers: list[str]
    roots: Tensor
    """The inputs' roots, (inputs, in, rank). Each serves as many consecutive layers."""
    energy: Tensor
    """‖W C^½‖² of each layer."""


class Guard:
    """Penalises an update that changes a layer's answer to the inputs that earlier tasks gave it.

    Each layer has a low-rank root of C, the sum of those inputs' second moments.
    """

    def __init__(
        self, adapters: Adapters, roots: Mapping[str, Tensor], previous: Mapping[str, Tensor]
    ) -> None:
        self.adapters = adapters
        readers: dict[str, list[str]] = defaultdict(list)
        for layer in adapters.layers:
            if input_name(layer) in roots:
                readers[input_name(layer)].append(layer)
        alike: dict[object, list[str]] = defaultdict(list)
        for name, layers in readers.items():
            alike[roots[name].shape, *(self._weight(layer).shape for layer in layers)].append(name)
        self._groups = [
            self._group({name: readers[name] for name in names}, roots) for names in alike.values()
        ]
        self._previous = [
            _through_roots(group, *adapters.stacked_factors(group.layers, previous)) for group in self._groups
        ]

    def penalty(self) -> Tensor | None:
        """The mean over all adapted layers of ‖(ΔW − ΔW_prev) C^½‖² / ‖W C^½‖². None while C is empty."""
        changes = []
        for group, previous in zip(self._groups, self._previous, strict=True):
            now = self.adapters.stacked([self.adapters.layers[name] for name in group.layers])
            changes.append(squared_change(_through_roots(group, *now), previous) / group.energy)
        return torch.cat(changes).sum() / len(self.adapters.layers) if changes else None

    def _weight(self, layer: str) -> Tensor:
        return self.adapters.layers[layer].base_layer.weight.detach().flatten(1)

    def _group(self, readers: Mapping[str, list[str]], roots: Mapping[str, Tensor]) -> _Group:
        layers = [layer for sharing in readers.values() for layer in sharing]
        energy = [(self._weight(layer) @ roots[input_name(layer)]).square().sum() for layer in layers]
        return _Group(layers, torch.stack([roots[name] for name in readers]), torch.stack(energy) + 1e-12)


def _through_roots(group: _Group, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """(up, down C^½) of each layer."""
    through = down.reshape(len(group.roots), -1, down.shape[-1]) @ group.roots
    return up, through.reshape(*down.shape[:2], -1)


# In units of the prompts' mean second moment.
BOUNDARY_RIDGE = 0.1


def _image_model(sums: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    tt, tv, vv = (sums[name] / sums["count"] for name in ("tt", "tv", "vv"))
    to_image = torch.linalg.solve(with_ridge(tt, BOUNDARY_RIDGE * mean_variance(tt)), tv)
    return to_image, vv - to_image.T @ tv - tv.T @ to_image + to_image.T @ tt @ to_image


def boundary_sums_of(sums: Mapping[str, Tensor], prompts: Tensor) -> dict[str, Tensor]:
    """Returns the boundary's sums for these prompts' classes alone, from the images that `sums` predict."""
    to_image, scatter = _image_model(sums)
    means, count = prompts @ to_image, prompts.new_tensor(len(prompts))
    return {
        "tt": prompts.T @ prompts,
        "tv": prompts.T @ means,
        "vv": means.T @ means + count * scatter,
        "count": count,
    }


class Boundary:
    """Keeps a task's prompts from taking over the images of earlier classes, which are gone.

    Three d × d `sums` over finished tasks' image-prompt pairs stand in for those images. They give a linear
    map from a class's prompt to its mean image, and the scatter around that. `earlier` holds those prompts.
    """

    def __init__(self, sums: Mapping[str, Tensor], earlier: Tensor, logit_scale: float) -> None:
        to_image, scatter = _image_model(sums)
        means = logit_scale * earlier @ to_image
        # For a Gaussian image x, log E exp(xᵀu) = meanᵀu + uᵀ scatter u / 2. Here u is a new prompt less
        # an earlier one, and the terms are sorted by whether they hold the new one twice, once or not at all.
        self._quadratic = logit_scale**2 / 2 * scatter
        scattered = earlier @ self._quadratic
        self._linear = means - 2 * scattered
        self._constant = ((scattered - means) * earlier).sum(dim=1, keepdim=True)

    def loss(self, prompts: Tensor) -> Tensor:
        """A bound on the cross-entropy of earlier images between their own prompt and these, (c, d)."""
        gaps = ((prompts @ self._quadratic) * prompts).sum(dim=1) + self._linear @ prompts.T + self._constant
        return functional.softplus(gaps.logsumexp(dim=1)).mean()
