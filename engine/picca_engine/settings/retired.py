"""Settings that an earlier release stored and this one no longer has."""

from picca_engine.settings.profile import Table

# For each of `picca`'s keys, the value that this release trains as.
RETIRED = {"averaging": False}


def retired_in(stored: Table) -> Table:
    """Those of a run's own profile, as a table to lay over today's settings. Users' files have no format."""
    method = stored.get("method")
    if "format" not in stored or not isinstance(method, dict) or method.get("name") != "picca":
        return {}
    retired = {key: method[key] for key in RETIRED if key in method}
    return {"method": retired} if retired else {}


def unhonoured(stored: Table) -> list[str]:
    """A clause for each setting that this release cannot train with."""
    return [
        f"method.{key} = {str(value).lower()}, which this release no longer has"
        for key, value in retired_in(stored).get("method", {}).items()
        if value != RETIRED[key]
    ]


def migrated(stored: Table) -> Table:
    """In today's keys. The first release had averaging, and no score term."""
    if not retired_in(stored):
        return stored
    method = {key: value for key, value in stored["method"].items() if key not in RETIRED}
    return stored | {"method": {"score_image": 0.0, "score_text": 0.0} | method}
