"""Makes text from outside safe to show on a terminal."""

import re

# C0 and C1 controls, the bidirectional overrides, and the stand-ins for bytes that are not UTF-8.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    if keep_lines:
        return "\n".join(printable(line) for line in text.splitlines())
    return _CONTROLS.sub("?", text.replace("\t", " "))
