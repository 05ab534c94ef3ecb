"""`zero-shot`: the untouched model, as a floor for the others."""

from picca_engine.methods.base import Method


class ZeroShot(Method):
    trains = False
