"""The fork server imports this, so that its children begin with what each of them would load.

It runs no tensor code, as torch's threads would not survive a fork.
"""

import gc
import tempfile
from importlib import import_module
from pathlib import Path

from tests.support.sharing import GC_THRESHOLD, share_between_runs

MODULES = (
    # A child imports its parent's main module, and the module of its target.
    *("pytest", "tests.support.steps", "tests.support.tiny"),
    *("picca_engine.process.set_up", "picca_engine.process.torchrun", "picca_engine.api.export"),
    *("picca_engine.jobs.__main__", "picca_engine.jobs.check", "picca_engine.jobs.audit"),
    *("picca_tui.cli", "picca_tui.commands.training", "picca_tui.commands.models"),
    "picca_tui.commands.results",
    # The engine imports these only where it needs them.
    *("peft", "scipy.linalg", "picca_engine.models.bridge", "picca_engine.models.transformers_backbone"),
)


def warm_up():
    for module in MODULES:
        import_module(module)
    import open_clip
    from PIL import Image

    from picca_engine.process import provenance
    from picca_engine.settings.loading import load_profile
    from tests.support.tiny import write_tiny_clip

    share_between_runs()
    Image.init()
    load_profile("demo")
    for library in provenance.LIBRARIES:
        provenance.version(library)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = open_clip.get_tokenizer(write_tiny_clip(Path(folder))["name"])
    # It remembers each word that it has split.
    for name in open_clip.IMAGENET_CLASSNAMES:
        tokenizer.encode(name)


gc.disable()
warm_up()
# Else a child's first collection would copy every page of these objects.
gc.freeze()
gc.set_threshold(GC_THRESHOLD)
gc.enable()
