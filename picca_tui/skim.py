"""A first look at a long history that has no snapshot, to show while it is read in full."""

import copy
import re
from collections.abc import Iterator

from picca_engine import limits
from picca_engine.contract.event_reader import EventReader
from picca_engine.contract.events import Event
from picca_engine.contract.state import RunState

WORTH_SKIMMING_BYTES = 4 * 1024 * 1024
WHOLE_TAIL_BYTES = 256 * 1024
PIECES = 200
LARGEST_PIECE_BYTES = 16 * 1024 * 1024
_RARE = re.compile(rb'"type": ?"(?:start|plan|evaluation|checkpoint|notice|alert|pause|end)"')
_FREQUENT = [re.compile(rb'"type": ?"%s"' % kind) for kind in (b"step", b"estimate", b"drift", b"system")]


def skim(reader: EventReader) -> RunState | None:
    """Exact in its status, its evaluations and its newest figures; its curves are sampled.

    None where so little is unread that the reader will be as quick.
    """
    unread = reader.file.stat().st_size - reader.offset if reader.file.exists() else 0
    if unread < WORTH_SKIMMING_BYTES:
        return None
    state, tail = copy.deepcopy(reader.state), reader.offset + unread - WHOLE_TAIL_BYTES
    with reader.file.open("rb") as stream:
        stream.seek(reader.offset)
        while (left := tail - stream.tell()) > 0 and (
            piece := stream.read(min(unread // PIECES, LARGEST_PIECE_BYTES, left))
        ):
            for line in _telling_lines(piece + stream.readline(limits.EVENT_BYTES)):
                _apply(state, reader.parse(line))
        for line in stream.read(WHOLE_TAIL_BYTES).split(b"\n")[:-1]:
            _apply(state, reader.parse(line))
    return state


def _telling_lines(piece: bytes) -> Iterator[bytes]:
    """Every rare event, and the first of each frequent kind."""
    firsts = (pattern.search(piece, 0, WHOLE_TAIL_BYTES) for pattern in _FREQUENT)
    for at in sorted(found.start() for found in (*_RARE.finditer(piece), *firsts) if found):
        yield piece[piece.rfind(b"\n", 0, at) + 1 : piece.find(b"\n", at)]


def _apply(state: RunState, event: Event | None) -> None:
    if event is not None:
        state.apply(event)
