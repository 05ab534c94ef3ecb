"""Checks a tokenizer of transformers, and makes it do what its configuration says."""

from typing import Any

import transformers
from tokenizers import normalizers

from picca_engine.errors import InputError
from picca_engine.models.sources import NotLoadedError


def require_vocabulary(tokenizer: Any, source: str) -> None:
    """Refuses the tokenizer that the library makes without its files, to which all texts are alike."""
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise NotLoadedError(
            f"model.name: {source} lacks the files of its tokenizer or image processor; "
            "put them there with save_pretrained"
        )


def lower_if_trained_so(tokenizer: Any, *, is_siglip: bool) -> None:
    """Makes a tokenizer lower its texts where it ignores `do_lower_case`, as SigLIP 2's does."""
    is_siglip2 = is_siglip and isinstance(tokenizer, transformers.GemmaTokenizer)
    if not tokenizer.init_kwargs.get("do_lower_case", is_siglip2):
        return
    if tokenizer.encode("A Red Fox") == tokenizer.encode("a red fox"):
        return
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise InputError(
            f"model.name: its {type(tokenizer).__name__} cannot be made to heed do_lower_case; "
            'write class names and captions in lower case, and set model.preprocess = "library"'
        )
    backend = tokenizer.backend_tokenizer
    steps = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    # An export then lowers texts for everyone. A model's own class would load it with a fixed normaliser.
    tokenizer.__class__ = transformers.TokenizersBackend
