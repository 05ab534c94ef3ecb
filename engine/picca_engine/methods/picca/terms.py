"""The certificate's three losses, from how the adapters have moved some embeddings."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from picca_engine.devices.recording import Recorder, Tensors
from picca_engine.geometry.cca import centred, mean_variance
from picca_engine.geometry.certificate import Certificate, Transport, Transported
from picca_engine.methods.base import RunningState, prefixed, under
from picca_engine.methods.picca.issuing import CertificateLosses
from picca_engine.settings.methods import PiccaSettings

Moves = Mapping[str, tuple[Tensor, Tensor]]
"""(before, after) of "image", "text" and, for L_pi, "perturbed", whose `after` is (m, n, d)."""
# The parts of the running state that these losses read.
STATE = ("image.", "text.", "perturbed.", "frame.", "perturbed frame.", "target.")


class TransportedLosses:
    """For one task."""

    def __init__(
        self, certificate: Certificate, settings: PiccaSettings, running: RunningState, iterates: bool
    ) -> None:
        self._iterates = iterates
        self.certificate, self.settings, self.running = certificate, settings, running
        self._ridge = settings.transport_ridge * mean_variance(certificate.reference.tt).clamp(min=1e-9)

    def __call__(self, moves: Moves, step: int, recorder: Recorder) -> dict[str, Tensor]:
        """On a GPU, the steps between refreshes replay a CUDA graph."""
        settings = self.settings
        has_terms = settings.lambda1 or settings.lambda2 or settings.lambda3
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
            losses |= terms.alignment(self.plain_view(moves, running), step)
        if "perturbed" in moves:
            losses |= terms.prompts(self.perturbed_views(moves, running), step)
        return losses

    def plain_view(self, moves: Moves, running: RunningState) -> Transported:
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
        running, after = RunningState(), under("after.", inputs)
        running.values = under("state.", inputs)
        moves = {group: (before, after[group]) for group, before in under("before.", inputs).items()}
        losses = self.evaluate(moves, running, step)
        return torch.stack(list(losses.values())), (list(losses), running.proposed)
