"""Exceptions to plain data and back. Loading imports nothing, and calls no constructor of a user's class."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

from .._errors import SerializationError
from ._classes import attributes_of, find_class, is_model, is_record, remember, set_attributes, slots_of
from ._packing import pack_plain
from ._values import from_data, to_data

_MAX_DEPTH = 12
_MAX_TEXT = 1_000_000  # also the most bytes of one attribute
_STANDS_IN = "_greenroom_stands_in"
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def dump_error(error: BaseException, depth: int = _MAX_DEPTH) -> dict[str, Any]:
    """Its classes, text, arguments, attributes and cause. What is not data, a socket say, is left out."""
    remember(next(filter(_is_original, type(error).__mro__)))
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
            if len(pack_plain(node := _dump(value, depth))) < _MAX_TEXT:
                data["fields"][name] = node  # type: ignore[index]
    return data


def plain_error(
    classes: Sequence[Sequence[str]], text: str, fields: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What `dump_error` gives for an error whose fields are plain data."""
    nodes = {name: ["plain", value] for name, value in (fields or {}).items()}
    return {"classes": classes, "text": text, "fields": nodes}


def load_error(data: Mapping[str, Any]) -> Exception:
    """The exception, with its recorded text.

    If its class is not here, a subclass of the nearest that is stands in for it, under its name.
    """
    classes, text, fields = data["classes"] or [["builtins", "BaseException"]], data["text"], {}
    for name, node in data["fields"].items():
        with suppress(LookupError, TypeError, ValueError):
            fields[name] = _load(node)
    for name in classes:
        with suppress(Exception):  # it is not here, or can't be made from this
            cls = _find(name, Exception)
            error = _rebuild(cls if name is classes[0] else _stand_in(cls, *classes[0]), dict(fields), text)
            if name is not classes[0]:
                error.add_note(f"It was raised as {'.'.join(classes[0])}.")
            return error
    return RuntimeError(f"{classes[0][1]}: {text}")


@lru_cache(1_024)
def _stand_in(base: type, module: str, name: str) -> type:
    members = {"__module__": module, "__qualname__": name, _STANDS_IN: True}
    return type(name.rpartition(".")[2], (base,), members)


def _rebuild(cls: Any, fields: dict[str, Any], text: str) -> Exception:
    args = tuple(fields.pop("args", (text,)))
    if _is_validation_error(cls):
        return _validation_error(cls, fields)
    error = _blank(cls, args, fields)
    with suppress(Exception):
        if str(error) == text:
            return error
    # Its text comes from something that was left out.
    members = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    members |= {"__str__": lambda _: text, _STANDS_IN: True}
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


def _fields(error: BaseException) -> dict[str, Any]:
    """Attributes in slots, as `errno` is, and in the instance's own dict."""
    slots = {
        name: slot for name, slot in slots_of(type(error)).items() if getattr(error, name, None) is not None
    }
    del slots["__suppress_context__"]
    return attributes_of(error, slots)


def _set(target: Any, fields: Mapping[str, Any]) -> None:
    slots = slots_of(type(target))
    if isinstance(target, BaseException):
        slots |= {name: vars(BaseException)[name] for name in ("args", "__cause__")}
    elif is_model(type(target)):
        fields = {"__pydantic_extra__": None, "__pydantic_private__": None, **fields}
    set_attributes(target, fields, slots)


def _dump(value: Any, depth: int) -> list[Any]:
    """The codec takes no exceptions, so the containers that may hold one are taken apart here."""
    if (depth := depth - 1) < 0:
        raise TypeError("It is nested too deep")
    if isinstance(value, BaseException):
        return ["error", dump_error(value, depth - 2)]
    with suppress(SerializationError):
        return ["data", to_data(value)]
    if isinstance(value, Mapping):  # such as the headers of a response
        return ["dict", [[_dump(key, depth), _dump(item, depth)] for key, item in value.items()]]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_dump(item, depth) for item in value]]
    raise TypeError("It is not data")


def _load(node: Sequence[Any]) -> Any:
    match node:
        case ["data", data]:
            return from_data(data)
        case ["plain", value]:
            return value
        case ["error", data]:
            return load_error(data)
        case ["dict", pairs]:
            return {_load(key): _load(item) for key, item in pairs}
        case ["enum", name, member]:  # this and the next, as release 0.2.0 wrote them
            return _find(name, Enum).__members__[member]
        case ["object", name, fields] if is_record(cls := _find(name, object)):
            _set(value := object.__new__(cls), _load(fields))
            return value
        case [name, items]:
            return _CONTAINERS[name](map(_load, items))
    raise ValueError("It is not an encoded value")


def _is_original(cls: type) -> bool:
    return _STANDS_IN not in vars(cls)


def _name(cls: type) -> list[str]:
    return [cls.__module__, cls.__qualname__]


def _find(name: Sequence[str], base: type) -> Any:
    if (cls := find_class(":".join(name), lambda cls: issubclass(cls, base) and _is_original(cls))) is None:
        raise LookupError(name)
    return cls
