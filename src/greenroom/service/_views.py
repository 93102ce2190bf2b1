"""What the page shows of a team's state."""

from collections.abc import Mapping
from typing import Any

from greenroom.state import TeamParts
from greenroom.teams._internal import next_speakers

_LAST_ITEMS = 5
_FIRST_CHARACTERS = 2000


def glance(state: Mapping[str, Any], chosen: list[str]) -> dict[str, Any]:
    """The next speakers and each actor's state, at a size that does not grow with the conversation."""
    if not state:
        return {"next": chosen, "manager": None, "participants": {}}
    team = TeamParts.split(state)
    return {
        "next": next_speakers(state, chosen),
        "manager": _shorten(team.manager),
        "participants": _shorten(team.participants),
    }


def _shorten(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _shorten(item) for key, item in value.items()}
    if isinstance(value, list):
        last = [_shorten(item) for item in value[-_LAST_ITEMS:]]
        return last if len(value) <= _LAST_ITEMS else {"$length": len(value), "$last": last}
    if isinstance(value, str) and len(value) > _FIRST_CHARACTERS:
        return f"{value[:_FIRST_CHARACTERS]}… ({len(value):,} characters)"
    return value
