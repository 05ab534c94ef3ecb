"""Splits one line of typed overrides into the `key=value` items that `--set` takes."""

import re

from picca_engine.errors import InputError

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_KEY = r"[\w.-]+\s*="
_PIECE = re.compile(rf"{_QUOTED}|\S")
_NEXT = re.compile(rf"[\s,;]+(?:--set[\s=]+)?(?=['\"]?{_KEY})")


def split_overrides(line: str) -> list[str]:
    """A new item begins at each `key=` outside quotes and brackets, so values may hold spaces.

    A line pasted from a shell, with `--set` and quotes around whole items, means the same.
    """
    line = re.sub(r"^--set[\s=]+", "", line.strip())
    items, begin, depth = [], 0, 0
    for piece in _PIECE.finditer(line):
        depth += (piece[0] in ("[", "{")) - (piece[0] in ("]", "}"))
        if piece.start() >= begin and depth <= 0 and (gap := _NEXT.match(line, piece.end())):
            items.append(line[begin : piece.end()])
            begin = gap.end()
    items = [item[1:-1] if re.fullmatch(_QUOTED, item) else item for item in (*items, line[begin:]) if item]
    for item in items:
        if not re.match(_KEY, item):
            raise InputError(f"{item}: write key=value, as in train.steps=100")
    return items
