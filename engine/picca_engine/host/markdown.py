"""Users' names in Markdown, where they stay text and never become a link, a tag or a table's border."""

import re

from picca_engine.errors import printable

# The first group is a word that a code span can hold, in a table too.
_PIECE = re.compile(r"([^\s`|\\,;()]+)|[`|\\]")
_ADDRESS = re.compile(r"//|www\.|\.[^\W\d_]{2}|@.*\.|:.*@", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*_{}\[\]<>|#!&~$@]")


def markdown_text(text: str) -> str:
    return _PIECE.sub(_inert, printable(text))


def _inert(piece: re.Match[str]) -> str:
    if piece[1] and _ADDRESS.search(piece[1]):
        # GitHub and others link a bare address however it is escaped, but never one in a code span.
        address = piece[1].rstrip(".:")
        return f"`{address}`{piece[1][len(address) :]}"
    return _MARKUP.sub(r"\\\g<0>", piece[0])
