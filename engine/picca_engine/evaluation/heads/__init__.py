"""Classifiers beside the model. They read the base model, so what they have learned never goes stale."""

from picca_engine.evaluation.heads.base import Blend, ClosedFormFit, Columns, Head, HeadFit, HeadInputs
from picca_engine.evaluation.heads.calibration import BaseTexts
from picca_engine.evaluation.heads.gaussian import GaussianFit, GaussianHead
from picca_engine.evaluation.heads.lada import LadaFit, LadaHead
from picca_engine.evaluation.heads.ridge import RidgeFit, RidgeHead

__all__ = [
    "HEADS",
    "BaseTexts",
    "Blend",
    "ClosedFormFit",
    "Columns",
    "GaussianFit",
    "Head",
    "HeadFit",
    "HeadInputs",
    "LadaFit",
    "RidgeFit",
]

HEADS: dict[str, type[Head]] = {kind.name: kind for kind in (GaussianHead, RidgeHead, LadaHead)}
