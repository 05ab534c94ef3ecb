"""Classifiers beside the model. They read the untouched model, so what they have learned never goes stale."""

from picca_engine.evaluation.heads.base import Asked, ClosedFormFit, Columns, Head, HeadFit, untouched_logits
from picca_engine.evaluation.heads.gaussian import GaussianFit, GaussianHead
from picca_engine.evaluation.heads.lada import LadaFit, LadaHead
from picca_engine.evaluation.heads.ridge import RidgeFit, RidgeHead

__all__ = [
    "HEADS",
    "Asked",
    "ClosedFormFit",
    "Columns",
    "GaussianFit",
    "Head",
    "HeadFit",
    "LadaFit",
    "RidgeFit",
    "untouched_logits",
]

HEADS: dict[str, type[Head]] = {kind.name: kind for kind in (GaussianHead, RidgeHead, LadaHead)}
