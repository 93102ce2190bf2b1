"""Exceptions to plain data and back. Loading imports nothing, and calls no constructor of a user's class."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from types import MemberDescriptorType
from typing import Any

from .._errors import SerializationError
from ._packing import pack

_MAX_DEPTH = 12
_MAX_TEXT = 1_000_000  # also the most bytes of one attribute
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def dump_error(error: BaseException, depth: int = _MAX_DEPTH) -> dict[str, Any]:
    """Its classes, text, arguments, attributes and cause. What is not data, a socket say, is left out."""
    text = str(error).encode(errors="replace").decode()[:_MAX_TEXT]
    fields = _fields(error)
    if isinstance(error, AttributeError):
        fields.pop("obj", None)  # whatever the code was looking at, which is not the error's own
    if _is_validation_error(type(error)):
        report: Any = error
        fields = {"title": report.title, "errors": report.errors(include_url=False)}
    data = {"classes": [_name(cls) for cls in type(error).__mro__[:-2]], "text": text, "fields": {}}
    for name, value in {**fields, "args": error.args, "__cause__": error.__cause__}.items():
        with suppress(TypeError, SerializationError):
            if len(pack(node := _dump(value, depth))) < _MAX_TEXT:
                data["fields"][name] = node  # type: ignore[index]
    return data


def plain_error(
    classes: Sequence[Sequence[str]], text: str, fields: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What `dump_error` gives for an error whose fields are plain data."""
    nodes = {name: ["plain", value] for name, value in (fields or {}).items()}
    return {"classes": classes, "text": text, "fields": nodes}


def load_error(data: Mapping[str, Any]) -> Exception:
    """The exception, as the nearest of its classes that exists here. Its text is always the recorded one."""
    classes, text, fields = data["classes"] or [["builtins", "BaseException"]], data["text"], {}
    for name, node in data["fields"].items():
        with suppress(LookupError, TypeError, ValueError):
            fields[name] = _load(node)
    for name in classes:
        with suppress(Exception):  # it is not here, or can't be made from this
            error = _rebuild(_find(name, Exception), dict(fields), text)
            if name is not classes[0]:
                error.add_note(f"It was raised as {'.'.join(classes[0])}.")
            return error
    return RuntimeError(f"{classes[0][1]}: {text}")


def _rebuild(cls: Any, fields: dict[str, Any], text: str) -> Exception:
    args = tuple(fields.pop("args", (text,)))
    if _is_validation_error(cls):
        return _validation_error(cls, fields)
    error = _blank(cls, args, fields)
    with suppress(Exception):
        if str(error) == text:
            return error
    # Its text comes from something that was left out.
    members = {"__str__": lambda _: text, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return _blank(type(cls.__name__, (cls,), members), args, fields)


def _blank(cls: Any, args: tuple[Any, ...], fields: Mapping[str, Any]) -> Exception:
    for base in cls.__mro__:
        if base.__module__ == "builtins":
            with suppress(TypeError):  # of several built-in bases, only one may make it
                error: Exception = base.__new__(cls, *args)
                _set(error, {**fields, "args": args})
                return error
    raise TypeError(f"Cannot make a {cls.__name__}")


def _is_validation_error(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("pydantic_core._pydantic_core", "ValidationError")


def _validation_error(cls: Any, fields: Mapping[str, Any]) -> Exception:
    from pydantic_core import PydanticCustomError, PydanticKnownError

    lines = []
    for line in fields["errors"]:
        try:
            PydanticKnownError(line["type"], line.get("ctx"))
        except (KeyError, TypeError):
            line["type"] = PydanticCustomError(line["type"], line["msg"])
        lines.append(line)
    error: Exception = cls.from_exception_data(fields["title"], lines)
    return error


def _fields(value: Any) -> dict[str, Any]:
    """Attributes in slots, as `errno` is, and in the instance's own dict."""
    slots = (name for name, _ in _slots(type(value)) if name != "__suppress_context__")
    found = {name: item for name in slots if (item := getattr(value, name, None)) is not None}
    return found | getattr(value, "__dict__", {})


def _slots(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__:
        yield from ((name, slot) for name, slot in vars(base).items() if type(slot) is MemberDescriptorType)


def _set(target: Any, fields: Mapping[str, Any]) -> None:
    """Past any property or `__setattr__` of the class."""
    slots = dict(_slots(type(target)))
    if isinstance(target, BaseException):
        slots |= {name: vars(BaseException)[name] for name in ("args", "__cause__")}
    elif hasattr(type(target), "__pydantic_validator__"):
        fields = {"__pydantic_extra__": None, "__pydantic_private__": None, **fields}
    for name, value in fields.items():
        with suppress(AttributeError):  # it is read-only
            if name in slots:
                slots[name].__set__(target, value)
            else:
                vars(target)[name] = value


def _is_record(cls: type) -> bool:
    return is_dataclass(cls) or hasattr(cls, "__pydantic_validator__")


def _dump(value: Any, depth: int) -> list[Any]:
    kind, depth = type(value), depth - 1
    if depth < 0:
        raise TypeError("It is nested too deep")
    if isinstance(value, BaseException):
        return ["error", dump_error(value, depth - 2)]
    if isinstance(value, Enum):
        return ["enum", _name(kind), value.name]
    if _is_record(kind):
        return ["object", _name(kind), _dump(_fields(value), depth)]
    if isinstance(value, Mapping):
        return ["dict", [[_dump(key, depth), _dump(item, depth)] for key, item in value.items()]]
    for name, container in _CONTAINERS.items():
        if isinstance(value, container):
            return [name, [_dump(item, depth) for item in value]]
    return ["plain", value]


def _load(node: Sequence[Any]) -> Any:
    match node:
        case ["plain", value]:
            return value
        case ["error", data]:
            return load_error(data)
        case ["enum", name, member]:
            return _find(name, Enum).__members__[member]
        case ["dict", pairs]:
            return {_load(key): _load(item) for key, item in pairs}
        case ["object", name, fields] if _is_record(cls := _find(name, object)):
            _set(value := object.__new__(cls), _load(fields))
            return value
        case [name, items]:
            return _CONTAINERS[name](map(_load, items))
    raise ValueError("It is not an encoded value")


def _name(cls: type) -> list[str]:
    return [cls.__module__, cls.__qualname__]


def _find(name: Sequence[str], base: type) -> Any:
    """The class of that name. One that is local to a function, or has moved, is looked for among all."""
    module, qualname = name
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return found
    alike = [cls for cls in _descendants(base) if cls.__qualname__ == qualname]
    if local := [cls for cls in alike if cls.__module__ == module]:
        return local[-1]
    if len(alike) != 1 or alike[0].__module__ == "builtins":
        raise LookupError(qualname)
    return alike[0]


def _descendants(base: type) -> list[type]:
    found, queue = dict[type, None](), [base]
    for cls in queue:
        children: list[type] = type.__subclasses__(cls)
        new = [each for each in children if each not in found]
        found |= dict.fromkeys(new)
        queue += new
    return list(found)
