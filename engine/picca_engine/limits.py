"""Sizes past which input is refused, each well above real use, and the fewest images behind a stored sum."""

import re

PROFILE_BYTES = 4 * 1024 * 1024
TASKS = 1_000
CLASSES_PER_TASK = 100_000
IMAGE_PIXELS = 150_000_000
ASPECT_RATIO = 1_000
TEXT_LENGTH = 100_000
WORD_LENGTH = 2_000
EVENT_BYTES = 1024 * 1024
NAME_LENGTH = 200
# No model's context holds more, and a tokenizer would work through all of it before it cuts.
TOKENISED_LENGTH = 10_000
# `geometry/sums.py` explains these two.
FEWEST_IMAGES = 5
IMAGES_PER_DIRECTION = 4

# CLIP's tokenizer takes quadratic time over a run of letters. The look-behind keeps this search linear.
_LONG_WORD = re.compile(rf"(?<![^\W\d_])[^\W\d_]{{{WORD_LENGTH + 1},}}")


def text_fault(text: str) -> str:
    """Returns why a caption, class name or template is refused, as in "it {fault}". Empty if it is not."""
    if len(text) > WORD_LENGTH and (word := _LONG_WORD.search(text, 0, TEXT_LENGTH)):
        return f"has a word of over {WORD_LENGTH:,} letters, the limit ({word[0][:20]!r}...); shorten it"
    if len(text) > TEXT_LENGTH:
        return f"has {len(text):,} characters ({text[:20]!r}...); the limit is {TEXT_LENGTH:,}, so shorten it"
    return ""
