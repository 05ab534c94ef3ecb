"""When two spellings name the same class."""

from picca_engine.data.files import plain_text


def class_key(name: str) -> str:
    """Folders are named annual_crop or Annual Crop, and people type either."""
    return plain_text(name.replace("_", " ")).casefold()
