"""Reads the settings that an earlier release stored, some of which this one no longer has."""

from picca_engine.settings.profile import Table

# For each of `picca`'s keys, the value that this release trains as.
RETIRED = {"averaging": False}


def _stored_picca(stored: Table) -> Table:
    """Its `[method]`, if this is a run's own profile. Users' files have no format."""
    method = stored.get("method")
    return method if "format" in stored and isinstance(method, dict) and method.get("name") == "picca" else {}


def retired_in(stored: Table) -> Table:
    """As a table to lay over today's settings."""
    retired = {key: value for key, value in _stored_picca(stored).items() if key in RETIRED}
    return {"method": retired} if retired else {}


def unhonoured(stored: Table) -> list[str]:
    """A clause for each setting that this release cannot train with."""
    return [
        f"method.{key} = {str(value).lower()}, which this release no longer has"
        for key, value in retired_in(stored).get("method", {}).items()
        if value != RETIRED[key]
    ]


def migrated(stored: Table) -> Table:
    """In today's keys, with values that train as the release that stored it did."""
    method, implied = _stored_picca(stored), Table()
    if retired_in(stored):
        implied |= {"score_image": 0.0, "score_text": 0.0}
    # A run stores every key, while a user's file that states its format may not.
    if method.get("lambda3") and "transport_ridge" in method:
        implied["prompt_target"] = "certificate"
    if not implied:
        return stored
    return stored | {"method": implied | {key: value for key, value in method.items() if key not in RETIRED}}
