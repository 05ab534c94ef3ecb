"""How `picca` and `picca-paper` come by their certificate: measured, or from certificate.safetensors."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from picca_engine.batches.feed import TaskInputs
from picca_engine.data.stream import load_pairs
from picca_engine.data.tasks import Task
from picca_engine.devices.placement import generator
from picca_engine.errors import InputError
from picca_engine.geometry.cca import (
    Covariances,
)
from picca_engine.geometry.certificate import TENSOR_NAMES, Certificate, Target, certify
from picca_engine.geometry.drift import Movement, principal_angles
from picca_engine.methods.base import Method, prefixed, under
from picca_engine.methods.picca.terms import MEASURED, CertificateLosses
from picca_engine.settings.methods import CertificateSettings
from picca_engine.settings.profile import Profile
from picca_engine.stored import FORMAT, check_format, verify_task_file

DIGEST = "sha256"
"""A tensor, as a certificate is copied out of its run. Those of the first release have none."""


def dump_certificate(certificate: Certificate) -> bytes:
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in certificate.tensors().items()}
    return safetensors.torch.save(tensors | {DIGEST: _digest(tensors)}, {"format": str(FORMAT)})


def load_certificate(path: str) -> Certificate:
    way_out = "name a certificate.safetensors from a run's checkpoints folder"
    try:
        with safe_open(path, "pt") as file:
            number = (file.metadata() or {}).get("format", "")
            if not number.isdecimal():
                raise InputError(f"{path}: it is not a certificate; {way_out}")
            check_format(int(number), path)
            tensors = {name: file.get_tensor(name) for name in TENSOR_NAMES}
            digest = file.get_tensor(DIGEST) if DIGEST in file.keys() else None  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: not a certificate that can be read ({error}); {way_out}") from None
    if digest is not None and not digest.equal(_digest(tensors)):
        raise InputError(f"{path}: it is damaged (its SHA-256 is not the recorded one); {way_out}")
    if Path(path).parent.name.startswith("after-task-"):
        verify_task_file(Path(path))
    certificate = Certificate.from_tensors({name: tensor.float() for name, tensor in tensors.items()})
    if not all(tensor.isfinite().all() for tensor in certificate.tensors().values()):
        raise InputError(f"{path}: it holds values that are not finite; {way_out}")
    return certificate


def _digest(tensors: dict[str, Tensor]) -> Tensor:
    content = b"".join(tensors[name].detach().double().numpy().tobytes() for name in TENSOR_NAMES)
    return torch.tensor(list(hashlib.sha256(content).digest()), dtype=torch.uint8)


MOST_REFERENCE_PAIRS = 4096


class Certified(Method):
    Settings = CertificateSettings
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

    def start(self, feed: TaskInputs) -> None:
        self.context.reader.progress("making the certificate", 0, 0)
        certificate = (
            self._saved(self.settings.certificate) if self.settings.certificate else self.measure(feed)
        )
        self.carried |= prefixed("certificate.", certificate.tensors())

    def measure(self, feed: TaskInputs) -> Certificate:
        raise NotImplementedError

    def begin_task(self, feed: TaskInputs) -> None:
        issued = Certificate.from_tensors(under("certificate.", self.carried))
        self.terms = CertificateLosses(
            issued, self.settings, self.running, self.model.placement.saves_launches
        )

    def certificate(self) -> Certificate:
        return self.terms.issued._replace(target=self.terms.target)

    def certificate_drift(self) -> Movement | None:
        if not (measured := under(MEASURED, self.running.values)):
            return None
        issued, now = (
            Target(*(part.cpu() for part in target))
            for target in (self.terms.issued.target, Target(**measured))
        )
        return Movement(
            now.correlations.sort(descending=True).values,
            issued.correlations,
            principal_angles(issued.image_basis, now.image_basis),
            principal_angles(issued.text_basis, now.text_basis),
        )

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
