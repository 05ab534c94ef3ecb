"""What `picca` and `picca-paper` share: making a certificate, and its three losses."""

import torch
from torch import Tensor

from picca_engine.compute.seeds import generator
from picca_engine.contract.errors import InputError
from picca_engine.contract.method_settings import CertificateSettings
from picca_engine.contract.settings import Profile
from picca_engine.data.stream import load_pairs
from picca_engine.data.tasks import Task
from picca_engine.feeding.feed import Feed
from picca_engine.geometry.alignment import Held, View, align, hold, text_span
from picca_engine.geometry.cca import LEAST_ITERATED_RIDGE, Covariances, decompose
from picca_engine.geometry.certificate import Certificate, Target, certify
from picca_engine.geometry.sketch import orthonormal
from picca_engine.methods.base import Method, prefixed, under
from picca_engine.methods.certificate_file import load_certificate
from picca_engine.methods.running import RunningState

MOST_REFERENCE_PAIRS = 4096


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
        settings, target, losses = self.settings, self.target, {}
        now = align(view, self._held("frame.", view, step), self.issued.ridge)
        if settings.lambda1:
            losses["spec"] = settings.lambda1 * target.spectral_loss(now.correlations, settings.xi)
        if settings.lambda2:
            bases = orthonormal(torch.stack([now.image_span, now.text_span]))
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


class Certified(Method):
    settings: CertificateSettings
    terms: CertificateLosses

    @classmethod
    def check(cls, settings: CertificateSettings, profile: Profile) -> None:
        if settings.certificate and settings.reference:
            raise InputError("method.certificate and method.reference are both set; keep one")
        try:
            if settings.certificate:
                load_certificate(settings.certificate)
            if settings.reference:
                load_pairs(settings.reference, profile.benchmark.root, limit=MOST_REFERENCE_PAIRS)
        except InputError as error:
            key = "certificate" if settings.certificate else "reference"
            raise type(error)(*(f"method.{key}: {problem}" for problem in error.problems)) from None

    def start(self, feed: Feed) -> None:
        super().start(feed)
        self.context.reader.progress("making the certificate", 0, 0)
        certificate = (
            self._saved(self.settings.certificate) if self.settings.certificate else self.measure(feed)
        )
        self.carried |= prefixed("certificate.", certificate.tensors())

    def measure(self, feed: Feed) -> Certificate:
        raise NotImplementedError

    def begin_task(self, feed: Feed) -> None:
        issued = Certificate.from_tensors(under("certificate.", self.carried))
        self.terms = CertificateLosses(
            issued, self.settings, self.running, self.model.placement.saves_launches
        )

    def certificate(self) -> Certificate:
        return self.terms.issued._replace(target=self.terms.target)

    def reference_pairs(self) -> Task | None:
        if self.settings.reference is None:
            return None
        root, progress = self.context.profile.benchmark.root, self.context.reader.progress
        return load_pairs(self.settings.reference, root, progress, MOST_REFERENCE_PAIRS)

    def certify(self, reference: Covariances, *, shared_sketch: bool) -> Certificate:
        return certify(
            reference,
            k=self.settings.k,
            h=self.settings.h,
            relative_ridge=self.settings.ridge,
            sketch=self.settings.sketch,
            shared_sketch=shared_sketch,
            rng=generator(self.context.profile.train.seed, "sketch"),
        )

    def _saved(self, path: str) -> Certificate:
        tensors = load_certificate(path).tensors()
        if len(tensors["vv"]) != self.model.dim:
            raise InputError(
                f"method.certificate: {path} is for embeddings of {len(tensors['vv'])} dimensions, and this "
                f"model's have {self.model.dim}; use a certificate of the same model"
            )
        return Certificate.from_tensors(
            {name: self.model.placement.put(value) for name, value in tensors.items()}
        )
