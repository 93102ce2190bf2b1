"""What a step takes and gives, as data that a record can hold.

pydantic is imported where it is used, so that a program that only reads a store does not load it.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import is_
from types import FunctionType
from typing import Any, NamedTuple, get_type_hints
from weakref import WeakKeyDictionary

from greenroom.runtime import SerializationError
from greenroom.runtime._internal import (
    LEAVES,
    TAG,
    SealedList,
    adapter_for,
    canonical,
    from_data,
    hints_of,
    identity,
    is_model,
    pack_plain,
    to_data,
    without_classes,
)

from .._snapshot import History, dump_item
from ._scope import Scope

_STAMPS = frozenset({"id", "created_at"})
_OF_A_MESSAGE = _STAMPS | {"source", "models_usage"}

UNNAMED = "model"  # a model call that no agent has put its name to
TOOK_EFFECT = "The call took effect; its result was lost."  # a person's yes, as a model gets it

_codecs: WeakKeyDictionary[Callable[..., Any], "ResultCodec"] = WeakKeyDictionary()


class Arguments:
    """What a call is known by. Equal arguments give the same identity in every process.

    The actor or the agent whose code makes the call is no argument. Nor is what differs on each try: a chat
    message's id and time and, if `given_only`, any field that another pydantic model filled in itself.
    """

    def __init__(self, values: Sequence[Any], scope: Scope, *, given_only: bool = False) -> None:
        self._is_current = not Scope.lacks("whole values")
        self._described: list[Any] = []
        self.problem: SerializationError | None = None
        self._digest = hashlib.blake2b(digest_size=8)
        for value in values:
            if _is_simple(value):
                self._digest.update(pack_plain(value))
                self._described.append(value)
            elif any(value is owner for owner in scope.owners.values()):
                self._described.append("<self>" if self._is_current else _by_type(value))
            else:
                self._add(value, given_only)

    def _add(self, value: Any, given_only: bool) -> None:
        shown = value.model_dump(exclude_unset=True) if given_only and is_model(type(value)) else value
        try:
            data = to_data(value, hints_of(type(value)), hide_secrets=True)
        except SerializationError as error:
            self.problem = self.problem or error
        else:
            steady = _steady(data, given_only) if self._is_current else data
            self._digest.update(canonical(identity(steady, given_only=given_only)))
            if steady is not data:
                shown = without_classes(steady)
            elif shown is value and self._is_current and not is_plain(value):
                shown = _with_its_sets(value, data)
        self._described.append(describe(shown))

    def describe(self) -> list[Any]:
        return self._described

    def identify(self, input: Any) -> tuple[Any, str]:
        return input, self._digest.hexdigest()

    def refusal(self, title: str) -> SerializationError:
        advice = "Pass an id in place of a record, and close over a client in place of passing it."
        return SerializationError(f"The arguments of {title} can't identify it. {self.problem} {advice}")


def _is_simple(value: Any) -> bool:
    """Most arguments and results are such values, which the codec and JSON both take as they are."""
    kind = type(value)
    return value is None or kind is bool or kind is int or (kind is str and value.isascii())


def _steady(data: Any, given_only: bool) -> Any:
    """What `to_data` gave, less the fields that differ on each try. With none, it is the same object."""
    kind = type(data)
    if kind is dict and TAG in data and "shape" in data:
        fields = data["value"]
        # Which of a message's fields were given is no guide: one that a state was loaded with has them all.
        omitted = _STAMPS if fields.keys() >= _OF_A_MESSAGE else data.get("unset", ()) if given_only else ()
        if omitted:
            kept = {name: _steady(item, given_only) for name, item in fields.items() if name not in omitted}
            return {**data, "value": kept, "unset": []}
    if kind not in (dict, list, tuple):
        return data
    items = data.values() if kind is dict else data
    steady = [_steady(item, given_only) for item in items]
    if all(map(is_, steady, items)):
        return data
    return dict(zip(data, steady, strict=True)) if kind is dict else kind(steady)


def is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is dict:
        return all(map(is_plain, value)) and all(map(is_plain, value.values()))
    if kind in (list, tuple, set, frozenset, SealedList):
        return all(map(is_plain, value))
    return kind in LEAVES


def is_plain_input(value: Any, what: str) -> bool:
    try:
        return is_plain(value)
    except RecursionError:
        raise ValueError(f"{what} holds itself, or is nested too deeply") from None


def _with_its_sets(value: Any, data: Any) -> Any:
    """As JSON, pydantic would list a set within an object in this process's own order."""
    if not _holds_set(data):
        return value
    try:
        return adapter_for(Any).dump_python(value, by_alias=True, warnings=False)
    except (TypeError, ValueError):  # the set holds records, which become mappings
        return without_classes(data)


def _holds_set(data: Any) -> bool:
    kind = type(data)
    if kind is dict:
        return any(map(_holds_set, (*data, *data.values())))
    # A set of objects has become a node, which names its class.
    is_set = kind in (set, frozenset) or (kind is str and data in ("builtins:set", "builtins:frozenset"))
    return is_set or (kind not in LEAVES and any(map(_holds_set, data)))


def describe(value: Any) -> Any:
    """A value as JSON data, for people to read. An object with no such form counts by its type."""
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=repr)  # a set's order differs between processes
    if isinstance(value, list | tuple | deque):
        return [describe(item) for item in value]
    if isinstance(value, dict):
        return {str(describe(k) if _is_set(k) else k): describe(item) for k, item in value.items()}
    if not hasattr(value, "__next__"):  # reading it would use it up
        from pydantic_core import to_jsonable_python

        with suppress(TypeError, ValueError):
            return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings", fallback=_by_type)
    return _by_type(value)


def _is_set(key: Any) -> bool:
    return isinstance(key, frozenset) or (isinstance(key, tuple) and any(map(_is_set, key)))


def _by_type(value: Any) -> str:
    return f"<{type(value).__name__}>"


def prompt_summary(request: dict[str, Any]) -> dict[str, Any]:
    """Enough of a request to a model to show what it was: its shape, and its first and last messages."""
    messages = request["messages"]
    if isinstance(messages, History):
        messages = [dump_item(messages.items[at]) for at in (0, messages.length - 1) if messages.length]
    shape = [bool(request.get("tools")), bool(request.get("json_output"))]
    ends = [str(each.get("content")) for each in (*messages[:1], *messages[-1:])]
    return {"shape": shape, "ends": ends, "tools": request.get("tools", [])[:]}


class ResultCodec(NamedTuple):
    """For the results of one function."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]
    told: Callable[[str], Any]


def result_codec(function: Callable[..., Any]) -> ResultCodec:
    function = getattr(function, "func", function)
    function = getattr(function, "__func__", function)
    if (may_keep := type(function) is FunctionType) and (codec := _codecs.get(function)):
        return codec
    try:
        declared = get_type_hints(function).get("return", Any)
    except (NameError, TypeError):  # a name may be defined by the next call
        declared, may_keep = Any, False
    codec = ResultCodec(*(partial(each, declared=declared) for each in (dump_value, load_value, told_value)))
    if may_keep:
        _codecs[function] = codec
    return codec


def dump_value(value: Any, declared: Any) -> dict[str, Any]:
    """Raise `SerializationError` unless `load_value` would give the value back, with its types."""
    if _is_simple(value):
        return {"plain": value}
    data = to_data(value, hints_of(declared))
    return {"plain": from_data(data)} if is_plain(value) else {"data": data}


def told_value(text: str, declared: Any) -> Any:
    """A step's result from a person's words. Raises ValueError unless they fit the type that it returns."""
    from pydantic import PydanticUserError, TypeAdapter

    if declared is type(None):
        return None
    if text is TOOK_EFFECT and declared is not Any:
        raise ValueError("A yes is no result")
    try:
        adapter = TypeAdapter(declared)
    except PydanticUserError:  # nobody could write one down
        return text
    with suppress(ValueError):
        return adapter.validate_python(text)
    return adapter.validate_json(text)


def load_value(data: dict[str, Any], declared: Any) -> Any:
    if "data" in data:
        return from_data(data["data"], hints_of(declared))
    if "plain" in data:
        return data["plain"]
    from pydantic import TypeAdapter

    return TypeAdapter(declared).validate_python(data["typed"])
