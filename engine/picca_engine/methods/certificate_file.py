"""certificate.safetensors, which a profile can name to hold another run to the same geometry."""

import safetensors.torch
from safetensors import SafetensorError, safe_open

from picca_engine.contract.errors import InputError
from picca_engine.contract.stored import FORMAT, check_format
from picca_engine.geometry.certificate import TENSOR_NAMES, Certificate


def dump_certificate(certificate: Certificate) -> bytes:
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in certificate.tensors().items()}
    return safetensors.torch.save(tensors, {"format": str(FORMAT)})


def load_certificate(path: str) -> Certificate:
    way_out = "name a certificate.safetensors from a run's checkpoints folder"
    try:
        with safe_open(path, "pt") as file:
            number = (file.metadata() or {}).get("format", "")
            if not number.isdecimal():
                raise InputError(f"{path}: it is not a certificate; {way_out}")
            check_format(int(number), path)
            certificate = Certificate.from_tensors(
                {name: file.get_tensor(name).float() for name in TENSOR_NAMES}
            )
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: not a certificate that can be read ({error}); {way_out}") from None
    if not all(tensor.isfinite().all() for tensor in certificate.tensors().values()):
        raise InputError(f"{path}: it holds values that are not finite; {way_out}")
    return certificate
