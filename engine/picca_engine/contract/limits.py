"""Sizes past which input is refused. Each lies well above real use."""

PROFILE_BYTES = 4 * 1024 * 1024
TASKS = 1_000
CLASSES_PER_TASK = 100_000
IMAGE_PIXELS = 150_000_000
EVENT_BYTES = 1024 * 1024
NAME_LENGTH = 200
