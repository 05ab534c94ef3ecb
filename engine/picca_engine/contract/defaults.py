"""Defaults that depend on the chosen model."""

from typing import Any

from picca_engine.contract.method_settings import BUILT_IN_METHODS

Table = dict[str, Any]

BRIDGE: Table = {
    "lora": {"rank": 8, "targets": "all", "blocks": 1},
    "head": {"features": 4096},
    "benchmark": {"prompts": "plain"},
    "train": {"steps": 60, "batch_size": 32, "learning_rate": 0.002, "schedule": "constant", "warmup": 0.0},
    "monitor": {"samples": 40, "probe_pairs": 200},
}
BRIDGE_METHOD: Table = {"k": 32, "h": 192, "perturbations": 2}


def model_defaults(model: object, method: object) -> Table:
    """The tables that lie beneath a profile which names this model and method."""
    if model == "bridge":
        known = BUILT_IN_METHODS[method].model_fields if method in list(BUILT_IN_METHODS) else {}
        return {
            **BRIDGE,
            "model": {"pretrained": "own"},
            "method": {key: value for key, value in BRIDGE_METHOD.items() if key in known},
        }
    # A hub repository or a folder brings its own weights.
    return {"model": {"pretrained": "own"}} if isinstance(model, str) and ":" in model else {}
