"""`rail`: primal RAIL. The model stays frozen and the ridge head, which this name turns on, learns."""

from picca_engine.methods.base import Method


class Rail(Method):
    trains = False
