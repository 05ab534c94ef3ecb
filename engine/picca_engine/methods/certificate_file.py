"""certificate.safetensors, which a profile can name to hold another run to the same geometry."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from picca_engine.contract.errors import InputError
from picca_engine.contract.stored import FORMAT, check_format, verify_task_file
from picca_engine.geometry.certificate import TENSOR_NAMES, Certificate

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
