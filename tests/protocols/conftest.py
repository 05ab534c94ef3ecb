from functools import cache

import open_clip
import pytest

_built_once = cache(open_clip.SimpleTokenizer)


@pytest.fixture(autouse=True)
def _one_tokenizer(monkeypatch):
    """Building it is a third of a tiny run."""
    monkeypatch.setattr(open_clip, "get_tokenizer", lambda *_: _built_once(context_length=32))
