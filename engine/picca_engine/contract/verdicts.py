"""The verdicts of `--require` that a run keeps. They lie in run.json, so that none is lost on its own."""

import fcntl
import time
from collections.abc import Sequence

from pydantic import BaseModel, ValidationError

from picca_engine.contract.errors import InputError
from picca_engine.contract.metrics import Score
from picca_engine.contract.run_folder import RunFolder


class Verdict(BaseModel):
    key: str
    requirement: str
    value: Score
    holds: bool
    message: str
    time: float = 0.0


def read_verdicts(run: RunFolder) -> list[Verdict]:
    """Those of each key's latest check."""
    try:
        return [Verdict.model_validate(one) for one in run.record().get("verdicts", [])]
    except (TypeError, ValidationError):
        raise InputError(
            f"{run.record_file}: its verdicts are damaged; restore it from a copy of the run"
        ) from None


def store_verdicts(run: RunFolder, verdicts: Sequence[Verdict]) -> None:
    """They replace the earlier ones of their keys, and no others. Raises OSError in a read-only folder."""
    with (run.path / "verdicts.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        keys = {verdict.key for verdict in verdicts}
        kept = [verdict.model_dump() for verdict in read_verdicts(run) if verdict.key not in keys]
        run.update_record(verdicts=kept + [one.model_dump() | {"time": time.time()} for one in verdicts])


def misses(verdicts: Sequence[Verdict]) -> list[Verdict]:
    return [verdict for verdict in verdicts if not verdict.holds]


def refuse_if_missed(run: RunFolder) -> None:
    if standing := misses(read_verdicts(run)):
        raise InputError(
            *(
                f"{run.path}: {verdict.message}. The miss stands until --require checks {verdict.key} again "
                "and it holds; to go ahead with this run anyway, add --force (in Python, force=True)"
                for verdict in standing
            )
        )
