"""Texts laid end to end in rows of one width, so that a GPU meets little padding and few shapes."""

from typing import NamedTuple

import numpy as np

WIDTH = 128
# The numbers of rows between one power of two and the next.
SIZES_PER_DOUBLING = 4


class TextRows(NamedTuple):
    """For each slot, (rows, width): whose token it holds, and which. Padding is text 0's first token."""

    texts: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    """Each text's last slot, counted over all rows."""


def lay_out(lengths: np.ndarray) -> TextRows:
    """Each row takes the longest texts that are left, and fills its end with the shortest."""
    width, order = max(WIDTH, int(lengths.max())), np.argsort(lengths, kind="stable").tolist()
    starts, sizes = np.zeros_like(lengths), lengths.tolist()
    rows, short, long = 0, 0, len(order) - 1
    while short <= long:
        used = 0
        while short <= long and used + sizes[order[short]] <= width:
            if used + sizes[order[long]] <= width:
                text, long = order[long], long - 1
            else:
                text, short = order[short], short + 1
            starts[text], used = rows * width + used, used + sizes[text]
        rows += 1
    stride = max(1, (1 << rows.bit_length()) // (2 * SIZES_PER_DOUBLING))
    texts, positions = np.zeros((2, -(-rows // stride) * stride * width), dtype=np.int64)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    within = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
    texts[starts[owners] + within], positions[starts[owners] + within] = owners, within
    return TextRows(texts.reshape(-1, width), positions.reshape(-1, width), starts + lengths - 1)
