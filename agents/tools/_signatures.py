"""What a tool derives from its function's signature, kept so that a team factory does not derive it again.

A factory makes new closures, bound methods and partials for every run, so the function itself is no key. The
key is all that the signature is read from. It holds no object of the caller's, since defaults must be plain.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ._schema import arguments_model, type_hints

_MOST_KEPT = 2048
_PLAIN = (str, int, float, bytes, type(None), Enum, FieldInfo)


@dataclass(slots=True)
class Signature:
    arguments: type[BaseModel]
    returns: Any
    schemas: dict[bool, bytes] = field(default_factory=dict)
    """As JSON, by whether it is strict. Each tool has a copy of its own, since its user may edit that."""


def signature_of(name: str, function: Callable[..., Any]) -> Signature:
    try:
        kept = _place_for(name, _key(function))
    except TypeError:
        kept = []
    if not kept:
        kept.append(Signature(arguments_model(name, function), type_hints(function).get("return", Any)))
    return kept[0]


@lru_cache(_MOST_KEPT)
def _place_for(name: str, key: Hashable) -> list[Signature]:
    return []


def _key(function: Any) -> Hashable:
    """Raises TypeError, now or as it is hashed, for a function that has none."""
    if type(function) is MethodType:
        return "method", _key(function.__func__)
    if type(function) is partial and not vars(function):
        return len(function.args), tuple(function.keywords), _key(function.func)
    if type(function) is not FunctionType or hasattr(function, "__signature__"):
        raise TypeError
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    if not all(isinstance(each, _PLAIN) for each in defaults):
        raise TypeError
    hints, code = function.__annotations__, function.__code__
    # Equal values may read differently in a schema, as 1 and True do, or Literal["a", "b"] in another order.
    text = repr((hints, function.__defaults__, function.__kwdefaults__))
    inner = _key(function.__wrapped__) if hasattr(function, "__wrapped__") else None
    # Annotations that are text are looked up in the function's module, and equal code may be in two.
    return code, id(code), id(function.__globals__), tuple(hints.values()), defaults, text, inner
