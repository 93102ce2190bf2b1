"""Says how what runs today differs from what was recorded."""

import json
from collections.abc import Mapping
from typing import Any

_MOST_LINES = 40
_WIDEST = 300


def gist(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message's dump, less what is new each time that it is made."""
    return {**message, "id": None, "created_at": None}


def difference(what: str, recorded: Any, today: Any) -> str:
    """The place of the first difference, and the two values there."""
    import difflib

    path = ""
    while (key := _first_difference(recorded, today)) is not None:
        path += f"[{key}]" if isinstance(key, int) else f".{key}"
        recorded, today = _member(recorded, key), _member(today, key)
    lines = difflib.unified_diff(_lines(recorded), _lines(today), "recorded", "today", n=1, lineterm="")
    shown = [line for line in lines if not line.startswith("@@")][:_MOST_LINES]
    place = f" at {path.removeprefix('.')}" if path else ""
    return "\n".join([f"{what} differs{place}", *shown])


def _first_difference(recorded: Any, today: Any) -> Any:
    if isinstance(recorded, dict) and isinstance(today, dict):
        keys: Any = {**recorded, **today}
    elif isinstance(recorded, list) and isinstance(today, list):
        keys = range(max(len(recorded), len(today)))
    else:
        return None
    return next((key for key in keys if _member(recorded, key) != _member(today, key)), None)


def _member(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return ...


def _lines(value: Any) -> list[str]:
    """Long lines are folded, so that the diff narrows down to the part that changed."""
    if value is ...:
        return ["(nothing)"]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
    return [line[at : at + _WIDEST] for line in text.split("\n") for at in range(0, len(line) or 1, _WIDEST)]
