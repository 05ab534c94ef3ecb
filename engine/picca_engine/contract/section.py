"""The base of every table in a profile."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo


class Section(BaseModel):
    """Strict, so that `steps = true` or `steps = "5"` is an error and not a guess."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


def absolute(path: str, info: ValidationInfo) -> str:
    """Relative paths start at the profile's folder, which the loader passes as context."""
    folder = (info.context or {}).get("folder", Path.cwd())
    try:
        return str(folder / Path(path).expanduser())
    except RuntimeError:
        raise ValueError("that user has no home folder; write the path in full") from None


LocalPath = Annotated[str, AfterValidator(absolute)]
