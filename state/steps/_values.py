"""Turns what a step takes and gives into data that a journal can hold, and back, without running code."""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, get_type_hints
from uuid import UUID

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import to_jsonable_python

_LEAVES = frozenset(
    {str, int, float, bool, bytes, type(None), datetime, date, time, timedelta, Decimal, UUID}
)


def is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is dict:
        return all(map(is_plain, value)) and all(map(is_plain, value.values()))
    if kind in (list, tuple, set, frozenset):
        return all(map(is_plain, value))
    return kind in _LEAVES


def describe(value: Any) -> Any:
    """A step's input as JSON data. An object with no such form, a connection say, counts by its type."""
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=repr)  # a set's order differs between processes
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, dict):
        return {str(key): describe(item) for key, item in value.items()}
    if hasattr(value, "__next__"):
        return f"<{type(value).__name__}>"  # reading it would use it up
    return to_jsonable_python(
        value, bytes_mode="base64", inf_nan_mode="strings", fallback=lambda x: f"<{type(x).__name__}>"
    )


def return_type(function: Callable[..., Any]) -> Any:
    try:
        return get_type_hints(getattr(function, "func", function)).get("return", Any)
    except (NameError, TypeError):
        return Any


def dump_value(value: Any, declared: Any) -> dict[str, Any]:
    """Raise TypeError unless `load_value` would give an equal value back."""
    if is_plain(value):
        return {"plain": value}
    try:
        data = {"typed": TypeAdapter(declared).dump_python(value, mode="json", by_alias=True, warnings=False)}
        if load_value(data, declared) == value:
            return data
    except (PydanticUserError, TypeError, ValueError):
        pass
    raise TypeError(
        f"a {type(value).__name__} cannot be recorded: return plain data, "
        "or a dataclass or pydantic model that the function's return annotation names"
    )


def load_value(data: dict[str, Any], declared: Any) -> Any:
    return data["plain"] if "plain" in data else TypeAdapter(declared).validate_python(data["typed"])
