"""Continual fine-tuning of image-text models with PI-CCA.

The names below are the Python API. Each is imported at its first use, as most of them need torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from picca_engine.api.export import export as export
    from picca_engine.api.model import Model as Model
    from picca_engine.api.model import load_checkpoint as load_checkpoint
    from picca_engine.api.model import load_model as load_model
    from picca_engine.api.own_loop import PiccaLoss as PiccaLoss
    from picca_engine.api.runs import Run as Run
    from picca_engine.api.runs import read_run as read_run
    from picca_engine.api.runs import train as train
    from picca_engine.batches.feed import Batch as Batch
    from picca_engine.batches.feed import Feed as Feed
    from picca_engine.errors import InputError as InputError
    from picca_engine.errors import PiccaError as PiccaError
    from picca_engine.methods.base import Method as Method
    from picca_engine.methods.picca.method import Picca as Picca
    from picca_engine.methods.picca.paper import PiccaPaper as PiccaPaper
    from picca_engine.settings.methods import MethodSettings as MethodSettings
    from picca_engine.settings.methods import PaperSettings as PaperSettings
    from picca_engine.settings.methods import PiccaSettings as PiccaSettings

_MODULES = {
    "train": "api.runs",
    "read_run": "api.runs",
    "Run": "api.runs",
    "load_model": "api.model",
    "load_checkpoint": "api.model",
    "Model": "api.model",
    "export": "api.export",
    "PiccaLoss": "api.own_loop",
    "Method": "methods.base",
    "MethodSettings": "settings.methods",
    "Picca": "methods.picca.method",
    "PiccaSettings": "settings.methods",
    "PiccaPaper": "methods.picca.paper",
    "PaperSettings": "settings.methods",
    "Batch": "batches.feed",
    "Feed": "batches.feed",
    "PiccaError": "errors",
    "InputError": "errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
