"""`lora`: one adapter, trained on each task in turn with no protection."""

from picca_engine.methods.base import Method


class Lora(Method):
    pass
