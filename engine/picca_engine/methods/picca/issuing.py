"""How `picca` and `picca-paper` come by their certificate: measured, or from certificate.safetensors."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from picca_engine.batches.feed import TaskInputs
from picca_engine.batches.texts import Phrases
from picca_engine.data.stream import load_pairs
from picca_engine.data.tasks import Split, Task, pair_phrases, pair_template
from picca_engine.devices.placement import generator
from picca_engine.errors import InputError
from picca_engine.geometry.cca import Covariances
from picca_engine.geometry.certificate import TENSOR_NAMES, Certificate, Target, certify
from picca_engine.geometry.drift import Movement, principal_angles
from picca_engine.geometry.sums import FEWEST_IMAGES, NEGLIGIBLE, pair_covariances, thinned
from picca_engine.methods.base import Method, as_saved, prefixed, under
from picca_engine.methods.picca.terms import MEASURED, CertificateLosses
from picca_engine.settings.methods import CertificateSettings
from picca_engine.settings.profile import Profile
from picca_engine.stored import FORMAT, check_format, verify_task_file

DIGEST = "sha256"
"""An optional checksum within the file, as a certificate is copied out of its run."""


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
TOO_FEW = (
    f"it has too few images for a sum that gives none away; name {FEWEST_IMAGES} or more different pairs, "
    "or a class of that many"
)


class Pairs(NamedTuple):
    """Embedded images, each with the index of its class name or caption among `phrases`."""

    images: Tensor
    phrases: Phrases
    matches: Tensor

    def covariances(self) -> Covariances | None:
        texts = self.phrases.bank.embed_all()
        return pair_covariances(self.images, texts, self.matches, labelled=self.phrases.template is not None)


class Certified(Method):
    settings: CertificateSettings
    terms: CertificateLosses
    _last_measured: Mapping[str, Tensor] = {}

    @classmethod
    def check(cls, settings: CertificateSettings, profile: Profile) -> None:
        if settings.certificate and settings.reference:
            raise InputError("method.certificate and method.reference are both set; keep one")
        try:
            if settings.certificate:
                load_certificate(settings.certificate)
            if settings.reference:
                pairs = load_pairs(
                    settings.reference, profile.benchmark.root, limit=MOST_REFERENCE_PAIRS
                ).test
                if (np.bincount(pairs.labels).max() if pairs.labels else len(pairs)) < FEWEST_IMAGES:
                    raise InputError(f"{settings.reference}: {TOO_FEW}")
        except InputError as error:
            key = "certificate" if settings.certificate else "reference"
            raise type(error)(*(f"method.{key}: {problem}" for problem in error.problems)) from None

    def start(self, feed: TaskInputs) -> None:
        self.context.reader.progress("making the certificate", 0, 0)
        certificate = (
            self._saved(self.settings.certificate) if self.settings.certificate else self.measure(feed)
        )
        self.carried |= prefixed("certificate.", certificate.tensors())
        if self.settings.certificate:
            self.thin_certificate()

    def thin_certificate(self) -> None:
        """Reissues a loaded certificate from fewer directions if it spans its pairs."""
        issued = Certificate.from_tensors(under("certificate.", self.carried))
        vv, tt, vt = issued.reference
        # A tower's last normalisation can take one dimension away.
        if (rank := int(torch.linalg.matrix_rank(vv, rtol=NEGLIGIBLE, hermitian=True))) >= len(vv) - 1:
            return
        joint = thinned(torch.cat([torch.cat([vv, vt], 1), torch.cat([vt.T, tt], 1)]), rank)
        dim = len(vv)
        reference = Covariances(joint[:dim, :dim], joint[dim:, dim:], joint[:dim, dim:])
        certificate = self.certify(reference, shared_sketch=issued.image_sketch.equal(issued.text_sketch))
        self.carried |= as_saved(prefixed("certificate.", certificate.tensors()))
        self.running.values = {}

    def measure(self, feed: TaskInputs) -> Certificate:
        raise NotImplementedError

    def begin_task(self, feed: TaskInputs) -> None:
        issued = Certificate.from_tensors(under("certificate.", self.carried))
        self.terms = CertificateLosses(
            issued, self.settings, self.running, self.model.placement.saves_launches
        )

    def end_steps(self) -> None:
        """Keeps only the refreshed target, as the averages and frames tell of the last few batches."""
        self._last_measured = self._measured()
        self.running.values = prefixed("target.", under("target.", self.running.values))

    def certificate(self) -> Certificate:
        return self.terms.issued._replace(target=self.terms.target)

    def _measured(self) -> Mapping[str, Tensor]:
        return under(MEASURED, self.running.values) or self._last_measured

    def certificate_drift(self) -> Movement | None:
        if not (measured := self._measured()):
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

    def reference_pairs(self) -> tuple[Pairs, Covariances] | None:
        if self.settings.reference is None:
            return None
        root = self.context.profile.benchmark.root
        task = load_pairs(self.settings.reference, root, self.context.reader.progress, MOST_REFERENCE_PAIRS)
        pairs = self.embed_pairs(task, task.test, cached=True)
        if (covariances := pairs.covariances()) is None:
            raise InputError(f"method.reference: {self.settings.reference}: {TOO_FEW}")
        return pairs, covariances

    def embed_pairs(self, task: Task, split: Split, *, cached: bool) -> Pairs:
        images = self.context.reader.embed(split.images, "making the certificate", cached=cached)
        distinct, matches = np.unique(np.array(pair_phrases(task, split), dtype=object), return_inverse=True)
        phrases = Phrases(self.model, distinct.tolist(), pair_template(task))
        return Pairs(images, phrases, self.model.placement.put(matches))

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
