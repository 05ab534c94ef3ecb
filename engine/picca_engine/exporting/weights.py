"""The files of an export that hold tensors."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image

from picca_engine.api.milestone import Milestone
from picca_engine.api.model import Model, read_head
from picca_engine.api.restore import in_full_precision, restore_encoder
from picca_engine.contract.errors import InputError
from picca_engine.contract.export_record import ADAPTER_FOLDER, HEAD_FILE
from picca_engine.contract.stored import FORMAT
from picca_engine.exporting.peft_adapter import write_adapter
from picca_engine.models.open_clip_loading import needs_quick_gelu


@torch.no_grad()
def write_weights(folder: Path, milestone: Milestone) -> dict[str, Any]:
    """Returns its share of export.json."""
    profile, head = milestone.run.profile(), read_head(milestone)
    if profile.has_head and head is None:
        raise InputError(
            f"{milestone.run.path}: it no longer keeps the head as it was after {milestone.tasks[-1]}; "
            "export its last finished task"
        )
    encoder = restore_encoder(milestone, in_full_precision("cpu"))
    backbone, adapters, model = encoder.backbone, encoder.adapters, profile.model
    # Raises if it has diverged, as a run of the first release could without failing.
    served = Model(encoder)
    served.embed_texts("a photo.")
    served.embed_images([Image.new("RGB", (32, 32), "gray")])
    if backbone.library:
        backbone.save(folder, backbone.library_state(adapters.merged_state()), model)
    place = model.name.partition(":")[2]
    is_on_the_hub = backbone.library == "transformers" and not place.startswith("/")
    write_adapter(folder / ADAPTER_FOLDER, encoder, place if is_on_the_hub else None)
    if head is not None:
        tensors = {"expansion": head.expansion, "weights": head.weights}
        safetensors.torch.save_file(tensors, folder / HEAD_FILE, {"format": str(FORMAT)})
    changed = {adapters.tower_of[name] for name, (up, _) in adapters.whole_updates().items() if up.any()}
    return {
        "library": backbone.library or None,
        "base": model.model_dump()
        | {
            "forced_quick_gelu": needs_quick_gelu(model),
            "local_folder": place.startswith("/"),
            "local_weights": model.pretrained.startswith("/"),
        },
        "loss": "softmax" if backbone.logit_bias is None else "sigmoid",
        "reindex_images": "image" in changed,
        "reindex_texts": "text" in changed,
        "head": head and {"classes": [list(pair) for pair in head.classes], "share": head.share},
    }
